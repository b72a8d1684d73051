"""The server: it plans rounds, checks updates and keeps the models. Internal."""
