"""Code that both the server and the devices need. It is not public API."""
