"""Stateless random numbers: each is a hash of its arguments, so call order does not matter."""

import hashlib
from statistics import NormalDist

_NORMAL = NormalDist()


def uniform(*names: int | str) -> float:
    """Return a uniformly distributed number strictly between 0 and 1."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=6).digest()
    return (int.from_bytes(digest, "big") + 0.5) / 2**48


def normal(*names: int | str) -> float:
    return _NORMAL.inv_cdf(uniform(*names))
