"""The wire protocol, generated from proto/ by `make stubs`."""
