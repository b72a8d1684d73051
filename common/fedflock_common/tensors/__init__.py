"""Model weights as bytes, with and without compression."""
