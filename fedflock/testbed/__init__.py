"""Emulated fleets: local processes, shaped links and containers. Internal."""
