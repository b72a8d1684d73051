"""What a user supplies: validated settings, seeds and Python files."""
