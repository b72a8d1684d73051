"""Who trains in a round: a file a method. `base` holds the contract."""

from collections.abc import Mapping

from fedflock.server.selection.base import Selector
from fedflock.server.selection.fedcsga import FedCsga
from fedflock.server.selection.fedmix import FedMix
from fedflock.server.selection.greedyfl import GreedyFl
from fedflock.server.selection.inter import Inter
from fedflock.server.selection.intra import Intra
from fedflock.server.selection.random import Random

SELECTORS: Mapping[str, type[Selector]] = {
    "random": Random,
    "fedcsga": FedCsga,
    "fedmix": FedMix,
    "greedyfl": GreedyFl,
    "intra": Intra,
    "inter": Inter,
}
"""By the name that a workflow file uses."""
