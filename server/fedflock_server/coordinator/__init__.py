"""Every decision of a run, and no I/O: events and the time go in, commands come out."""

from fedflock_server.coordinator.coordinator import Coordinator

__all__ = ["Coordinator"]
