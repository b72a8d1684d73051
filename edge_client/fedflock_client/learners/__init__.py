"""Local training and evaluation on a device's data."""
