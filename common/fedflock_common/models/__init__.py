"""Models, their training settings and their scores."""
