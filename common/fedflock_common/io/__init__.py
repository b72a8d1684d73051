"""Durable files, and text that is safe to show in a terminal or a spreadsheet."""
