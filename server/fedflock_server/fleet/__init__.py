"""The devices: who is connected, their measurements, their clusters and their access."""
