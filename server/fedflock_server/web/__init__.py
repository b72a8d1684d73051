"""What a run looks like to its operator: the page, the report, the status and the metrics."""
