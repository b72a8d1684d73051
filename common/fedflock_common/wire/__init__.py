"""The gRPC protocol: generated stubs, channels, messages and the transfer of models."""
