"""The plain data that the coordinator works on: events, commands, saved state and records."""
