"""The devices: who is connected, their measurements and their access."""
