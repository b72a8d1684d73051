"""The server: it plans rounds, checks updates and stores models. It is not public API."""
