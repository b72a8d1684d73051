"""Federated learning on real edge devices."""
