"""Built-in datasets and users' own data."""
