"""Random numbers that depend only on their names, so that they can be asked for in any order."""

import hashlib
from statistics import NormalDist

_NORMAL = NormalDist()


def uniform(*names: int | str) -> float:
    """Strictly between 0 and 1."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=6).digest()
    return (int.from_bytes(digest, "big") + 0.5) / 2**48


def normal(*names: int | str) -> float:
    return _NORMAL.inv_cdf(uniform(*names))
