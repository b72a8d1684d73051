"""Text from users and peers, made safe to show."""


def printable(text: str, limit: int = 500) -> str:
    """Spell out control characters, so that they cannot drive a terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
