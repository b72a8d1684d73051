"""Round protocols: which messages a round sends, and when it closes."""
