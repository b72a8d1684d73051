"""Checks each device's data and model code for one task, and warns of what is wrong with them."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fedflock_common.config.seeds import derive_seed
from fedflock_common.data.own_data import Description, Layout
from fedflock_common.data.own_data.agreement import misfit
from fedflock_common.data.own_data.names import listing, name_key, positions
from fedflock_common.data.own_data.units import FEWEST_PEERS, UnitProfile, other_units
from fedflock_common.models.fingerprint import difference
from fedflock_common.wire.v1.fleet_pb2 import ModelFingerprint
from fedflock_server.jobs.task_warnings import TaskWarnings

MOST_PEERS = 64
"""A device's units are compared with those of this many others at most."""
SERVER = ""
"""Stands for the server among the devices. No device has this name."""
_DEVICE_FINDINGS = ("data_does_not_fit", "unreadable_samples")
_TASK_FINDINGS = ("leaking_neighbours", "augmented_validation", "little_held_back")
"""These are faults of the workflow or of all the data, so they blame no device."""


@dataclass(frozen=True)
class DeviceCheck:
    """What a device has said about its data and model code for one task."""

    description: Description | None = None
    model: ModelFingerprint | None = None
    findings: Mapping[str, str] = field(default_factory=dict)
    """By kind of warning."""


class DataChecks:
    """Decides which devices get no work for a task because of their data or code.

    Any thread may call its methods.
    """

    def __init__(self, warnings: TaskWarnings, check_units: bool) -> None:
        self.layout: Layout | None = None
        self.server_data: Description | None = None
        """The server's validation data counts as one more peer."""
        self.fingerprint: ModelFingerprint | None = None
        """That of the server's model, if it is the user's own."""
        self._warnings, self._check_units, self._lock = warnings, check_units, threading.Lock()
        self._peers: dict[str, UnitProfile] = {}
        self._peers_described: dict[str, Description] = {}
        self._in_scaling: frozenset[str] = frozenset()
        self._reporters: dict[str, set[str]] = {kind: set() for kind in _TASK_FINDINGS}
        self._other_code: dict[str, str] = {}
        self._other_units = warnings.by_device("other_units")  # from before a restart
        if not check_units:
            for id in list(self._other_units):
                self._set_units(id, None)

    def refusal(self, id: str) -> str | None:
        """Why the device gets no work for the task, if it gets none."""
        return self._other_code.get(id) or self._other_units.get(id)

    def screen(self, layout: Layout, descriptions: Mapping[str, Description]) -> list[Description]:
        """Check a whole fleet at once. Returns the descriptions to pool the scaling over."""
        with self._lock:
            self.layout = layout
            fitting = {id: d for id, d in descriptions.items() if self._check_fit(id, d)}
            server = self.server_data
            members = {SERVER: server} if server and not misfit(server, layout) else {}
            members |= {id: fitting[id] for id in sorted(fitting, key=derive_seed)}
            profiles = {id: UnitProfile.of(each, layout) for id, each in members.items()}
            self._peers = {id: profiles[id] for id in list(members)[:MOST_PEERS]}
            self._peers_described = {id: members[id] for id in self._peers}
            self._judge_units(profiles)
            return [each for id, each in fitting.items() if id not in self._other_units]

    def note_scaling(self, devices: Iterable[str]) -> None:
        """The layout's scaling has been pooled over these devices, unless they are set aside."""
        self._in_scaling = frozenset(devices) - self._other_units.keys()

    def check(self, id: str, check: DeviceCheck) -> set[str]:
        """Check one device. Returns the others that are set aside or let back as a result."""
        with self._lock:
            before, described = set(self._other_units), check.description
            self._check_code(id, check.model)
            kinds = [*_DEVICE_FINDINGS, *_TASK_FINDINGS]
            if described and self.layout:
                if self._check_fit(id, described):
                    self._add_peer(id, described, self.layout)
                else:  # the server's own words are enough, and quote no cell
                    kinds.remove("data_does_not_fit")
            for kind in kinds:
                self._note(id, kind, check.findings.get(kind))
            return (before ^ self._other_units.keys()) - {id}

    def note_findings(self, id: str, findings: Mapping[str, str]) -> None:
        """For the server or a simulated device, whose code needs no check."""
        with self._lock:
            for kind in (*_DEVICE_FINDINGS, *_TASK_FINDINGS):
                self._note(id, kind, findings.get(kind))

    def _note(self, id: str, kind: str, text: str | None) -> None:
        if kind == "data_does_not_fit":
            self._warnings.set(kind, text and _cannot_take_part(id, text), id)
        elif kind in _DEVICE_FINDINGS:
            self._warnings.set(kind, text and f"{id} {text}", id)
        else:
            reporters = self._reporters[kind]
            if reporters <= {id}:  # the first to report it words the warning
                self._warnings.set(kind, text and f"on {id or 'the server'}, {text}")
            (reporters.add if text else reporters.discard)(id)

    def _check_code(self, id: str, model: ModelFingerprint | None) -> None:
        if not (model and self.fingerprint):
            return
        how = difference(self.fingerprint, model)
        text = how and (
            f"the model code on {id} is not the server's: its model {how}, so its updates are not "
            "used. Copy the server's file to the device"
        )
        self._warnings.set("stale_code", text, id)
        self._other_code.pop(id, None)
        # With other tensors the device refuses its orders itself, and names the tensor.
        if text and model.tensors == self.fingerprint.tensors:
            self._other_code[id] = text

    def _check_fit(self, id: str, described: Description) -> bool:
        assert self.layout
        cause, known = misfit(described, self.layout), positions(self.layout.classes)
        new = [name for name in described.classes if name_key(name) not in known]
        text = None
        if new and not cause:
            text = (
                f"{id} has samples of the class {listing(new)}, which the task does not have, so "
                "they are left out. Correct the label, or start a new run with it under `classes`"
            )
        self._warnings.set("new_class", text, id)
        if cause:
            self._warnings.set("data_does_not_fit", _cannot_take_part(id, cause), id)
        return not cause

    def _add_peer(self, id: str, described: Description, layout: Layout) -> None:
        if self._peers_described.get(id) == described:
            return
        profile = UnitProfile.of(described, layout)
        if id in self._peers or len(self._peers) < MOST_PEERS:
            self._peers[id], self._peers_described[id] = profile, described
            self._judge_units(self._peers)  # the majority may have changed
        else:
            self._judge_units({id: profile})

    def _judge_units(self, profiles: Mapping[str, UnitProfile]) -> None:
        assert self.layout
        # After a restart, earlier verdicts stand until enough devices are back to compare.
        if self._check_units and len(self._peers) > FEWEST_PEERS:
            for id, profile in profiles.items():
                peers = [peer for other, peer in self._peers.items() if other != id]
                self._set_units(id, other_units(profile, peers, self.layout))

    def _set_units(self, id: str, cause: str | None) -> None:
        if id == SERVER:
            text = f"the server's validation data seems to be in other units: {cause}. Convert it"
            self._warnings.set("other_units", cause and text)
            return
        self._other_units.pop(id, None)
        if cause:
            spoilt = " The inputs' scaling already includes it, so start a new run too."
            self._other_units[id] = (
                f"{id} seems to record in other units, and is set aside: {cause}. Convert its "
                f"data; it is tried again when that changes.{spoilt * (id in self._in_scaling)} "
                "If the values are right, set `guards: false` for the task"
            )
        self._warnings.set("other_units", self._other_units.get(id), id)


def _cannot_take_part(id: str, cause: str) -> str:
    return f"{id} cannot take part: {cause}. Correct that on the device, or in the task's `dataset`"
