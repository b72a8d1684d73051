"""Executes the coordinator's commands, for both the gRPC server and the simulator."""
