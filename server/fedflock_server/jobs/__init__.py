"""One run of a workflow: its folder, its database and its models."""
