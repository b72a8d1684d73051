"""Emulated fleets: local processes, shaped links and containers. It is not public API."""
