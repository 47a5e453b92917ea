"""Format names and numbers for display."""

import re

# Control characters, bidirectional overrides and lone surrogates.
UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SURROGATE_ESCAPES = range(0xDC80, 0xDD00)  # the bytes of a file name that is not UTF-8


def escape_unprintable(text: str) -> str:
    """Return `text` as one line that UTF-8 can encode, with backslash escapes where necessary."""
    return UNPRINTABLE_PATTERN.sub(lambda match: escape_character(match[0]), text)


def escape_character(character: str) -> str:
    """Return the backslash escape of `character`, or of the byte that it stands for."""
    if ord(character) in SURROGATE_ESCAPES:
        return f"\\x{ord(character) & 0xFF:02x}"
    return character.encode("unicode_escape").decode()


def format_percent(fraction: float, decimals: int = 0) -> str:
    """Format `fraction` in percent. A value that only rounds to 0 or 100 gives "<1%" or ">99%"."""
    step = 10.0**-decimals
    rounded = round(100 * float(fraction), decimals)
    if rounded == 0 and fraction > 0:
        return f"<{step:.{decimals}f}%"
    if rounded == 100 and fraction < 1 - 1e-9:
        return f">{100 - step:.{decimals}f}%"
    return f"{rounded:.{decimals}f}%"


def format_quantity(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with thousands separators, and its noun. `plural` defaults to adding "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
