"""Compares the units of one task's devices, and decides which convert their values or sit out."""

from collections.abc import Iterable, Mapping

from fedflock_common.config.seeds import derive_seed
from fedflock_common.data.own_data import Description, Layout
from fedflock_common.data.own_data.calibration import estimate_conversion
from fedflock_common.data.own_data.conversion import Conversion
from fedflock_common.data.own_data.units import FEWEST_PEERS, UnitProfile, other_units
from fedflock_server.jobs.task_warnings import TaskWarnings

MOST_PEERS = 64
"""A device's units are compared with those of this many others at most."""
SERVER = ""
"""Stands for the server among the devices. No device has this name."""


class UnitChecks:
    """The verdicts on each device's units. Its caller holds a lock."""

    def __init__(self, warnings: TaskWarnings, enabled: bool) -> None:
        self.faults = warnings.by_device("other_units")  # from before a restart
        """The warning of each device in other units."""
        self.conversions: dict[str, Conversion] = {}
        """For those of them whose values can be converted."""
        self._warnings, self._enabled = warnings, enabled
        self._peers: dict[str, UnitProfile] = {}
        self._described: dict[str, Description] = {}
        """For the peers and the devices at fault, so that the same data is judged only once."""
        self._in_scaling: frozenset[str] = frozenset()
        if not enabled:
            for id in list(self.faults):
                self._clear(id)

    def screen(self, layout: Layout, descriptions: Mapping[str, Description]) -> None:
        """Judge a whole fleet, in place of any devices that were known."""
        ids = sorted(descriptions, key=lambda id: (id != SERVER, derive_seed(id)))
        profiles = {id: UnitProfile.of(descriptions[id], layout) for id in ids}
        self._peers, self.conversions = {id: profiles[id] for id in ids[:MOST_PEERS]}, {}
        self._judge(profiles, layout)
        self._described = {id: descriptions[id] for id in ids if self._is_kept(id)}

    def note_scaling(self, devices: Iterable[str]) -> None:
        """The layout's scaling has been pooled over those of these devices that have no fault."""
        self._in_scaling = frozenset(devices) - self.faults.keys()

    def add(self, id: str, described: Description, layout: Layout) -> None:
        """Judge a device that has joined, or whose data has changed."""
        if self._described.pop(id, None) != described:
            self.conversions.pop(id, None)
            profiles = {id: UnitProfile.of(described, layout)}
            if id in self._peers or len(self._peers) < MOST_PEERS:
                profiles = self._peers = self._peers | profiles  # the majority may have changed
            self._judge(profiles, layout)
        if self._is_kept(id):
            self._described[id] = described

    def _is_kept(self, id: str) -> bool:
        return id in self._peers or id in self.faults

    def _judge(self, profiles: Mapping[str, UnitProfile], layout: Layout) -> None:
        # After a restart, earlier verdicts stand until enough devices are back to compare.
        if not self._enabled or len(self._peers) <= FEWEST_PEERS:
            return
        found = {}
        for id, profile in profiles.items():
            if fault := other_units(profile, self._peers_of(id), layout):
                found[id] = fault
            else:
                self._clear(id)
        if fault := found.pop(SERVER, None):
            text = "the server's validation data seems to be in other units"
            self._warnings.set("other_units", f"{text}: {fault.cause}. Convert it")
        for id, fault in found.items():
            # A conversion is kept once it is made, since a device reads its data again for each.
            if id not in self.conversions:
                sound = self._peers_of(id, *found, *self.faults)
                if conversion := estimate_conversion(
                    profiles[id], sound, fault.quantities, has_label=not layout.classes
                ):
                    self.conversions[id] = conversion
                self.faults[id] = self._warning(id, fault.cause)
                self._warnings.set("other_units", self.faults[id], id)

    def _peers_of(self, *ids: str) -> list[UnitProfile]:
        return [peer for other, peer in self._peers.items() if other not in ids]

    def _clear(self, id: str) -> None:
        self.faults.pop(id, None)
        self.conversions.pop(id, None)
        self._warnings.set("other_units", None, id or None)

    def _warning(self, id: str, cause: str) -> str:
        outcome = "It is set aside until its data changes. Correct the data"
        if id in self.conversions:
            outcome = (
                "It trains on values that are converted by an estimate, but the model will be "
                "wrong on its raw values. Correct the data"
            )
        if id in self._in_scaling:
            outcome += ", and start a new run, since the inputs' scaling already includes it"
        return (
            f"{id} seems to record in other units: {cause}. {outcome}. If the values are right, "
            "set `guards: false` for the task"
        )
