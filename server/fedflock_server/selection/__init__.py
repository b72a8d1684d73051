"""Who trains in a round: a file a method. `base` holds the contract."""

from collections.abc import Mapping

from fedflock.server.selection.adaptive import Adaptive
from fedflock.server.selection.afl import Afl
from fedflock.server.selection.base import Selector
from fedflock.server.selection.coda import Coda
from fedflock.server.selection.fedcs import FedCs
from fedflock.server.selection.fedcsga import FedCsga
from fedflock.server.selection.fedmix import FedMix
from fedflock.server.selection.greedyfed import GreedyFed
from fedflock.server.selection.greedyfl import GreedyFl
from fedflock.server.selection.inter import Inter
from fedflock.server.selection.intra import Intra
from fedflock.server.selection.oort import Oort
from fedflock.server.selection.powd import PowD
from fedflock.server.selection.psi import Psi
from fedflock.server.selection.random import Random
from fedflock.server.selection.tdcfl import TdcflLike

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
