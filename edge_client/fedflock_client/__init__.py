"""The device client: it trains on data that never leaves the device. It is not public API."""
