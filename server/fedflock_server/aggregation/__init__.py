"""How updates combine into the next model."""
