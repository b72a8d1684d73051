"""The production coordinator on a virtual clock. Internal."""
