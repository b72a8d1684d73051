"""Who trains in a round, and how much. Each selector has a file, and `base` the interface."""

from collections.abc import Mapping

from fedflock_server.selection.adaptive import Adaptive
from fedflock_server.selection.afl import Afl
from fedflock_server.selection.base import Selector
from fedflock_server.selection.coda import Coda
from fedflock_server.selection.fedcs import FedCs
from fedflock_server.selection.fedcsga import FedCsga
from fedflock_server.selection.fedmix import FedMix
from fedflock_server.selection.greedyfed import GreedyFed
from fedflock_server.selection.greedyfl import GreedyFl
from fedflock_server.selection.inter import Inter
from fedflock_server.selection.intra import Intra
from fedflock_server.selection.oort import Oort
from fedflock_server.selection.powd import PowD
from fedflock_server.selection.psi import Psi
from fedflock_server.selection.random import Random
from fedflock_server.selection.tdcfl import TdcflLike

SELECTORS: Mapping[str, type[Selector]] = {
    "adaptive": Adaptive,
    "random": Random,
    "fedcsga": FedCsga,
    "fedmix": FedMix,
    "powd": PowD,
    "afl": Afl,
    "greedyfed": GreedyFed,
    "greedyfl": GreedyFl,
    "fedcs": FedCs,
    "oort": Oort,
    "coda": Coda,
    "intra": Intra,
    "inter": Inter,
    "psi": Psi,
    "tdcfl-like": TdcflLike,
}
"""By the name that a workflow file uses."""
