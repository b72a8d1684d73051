"""Shows a run to its operator: the live page, the report, the status and the metrics."""
