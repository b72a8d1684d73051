"""The device: it trains on data that never leaves it. Internal."""
