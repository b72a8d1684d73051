"""The adaptive selector with one part added or taken away, where no option does that."""

from dataclasses import replace

import numpy as np

from fedflock_server.selection.adaptive import Adaptive


class WholeEpochs(Adaptive):
    def choose(self, round):
        return replace(super().choose(round), samples={})


class PlainWeights(Adaptive):
    def choose(self, round):
        return replace(super().choose(round), weights={})


class Overselecting(Adaptive):
    """As many train at a time, and the last two are not waited for."""

    def choose(self, round):
        choice = super().choose(round)
        return replace(choice, enough=len(choice.reasons) - 2)


class NoMerits(Adaptive):
    def _priorities(self, devices, work, round):
        return np.asarray(round.rng.gumbel(size=len(devices)))
