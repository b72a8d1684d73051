"""Raises and clears one task's warnings from outside the coordinator."""

from collections import deque
from collections.abc import Iterable

from fedflock_server.state.events import Warned, WarningCleared, WarningEvent
from fedflock_server.state.records import RunWarning


class TaskWarnings:
    """Queues an event for the coordinator whenever one of its warnings changes."""

    def __init__(self, task: str, saved: Iterable[RunWarning], queue: deque[WarningEvent]) -> None:
        self._task, self._queue = task, queue
        self._texts = {(w.kind, w.device): w.text for w in saved if w.task == task}

    def set(self, kind: str, text: str | None, device: str | None = None) -> None:
        """Without a text, the warning is cleared."""
        if self._texts.get((kind, device)) == (text or None):
            return
        if text:
            self._texts[kind, device] = text
            warning = RunWarning(kind=kind, text=text, task=self._task, device=device)
            self._queue.append(Warned(warning))
        else:
            del self._texts[kind, device]
            self._queue.append(WarningCleared(self._task, kind, device))

    def has(self, kind: str, device: str | None = None) -> bool:
        return (kind, device) in self._texts

    def by_device(self, kind: str) -> dict[str, str]:
        return {id: text for (other, id), text in self._texts.items() if other == kind and id}
