"""Makes arbitrary text, such as a path or a log line, safe to show in a terminal or a plot."""


def escape_unprintable(text: str) -> str:
    """Replace control characters and undecodable bytes with their backslash escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_label(text: str) -> str:
    """Escape text for matplotlib: `$` starts TeX, and a control character makes an SVG invalid."""
    return escape_unprintable(text).replace("$", r"\$")
