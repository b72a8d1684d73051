"""Helpers that format text for messages and logs."""


def printable(text: str, limit: int = 500) -> str:
    """Escape control characters, so that text cannot control a terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
