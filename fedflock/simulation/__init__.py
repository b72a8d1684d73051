"""Runs the real coordinator and trainers on a virtual clock. It is not public API."""
