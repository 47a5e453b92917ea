"""Text formatting for messages and CSV cells."""

from collections.abc import Iterable

MAX_LISTED_ITEMS = 8
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "2 classes"."""
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def format_list(names: Iterable[object]) -> str:
    """Return the first `MAX_LISTED_ITEMS` names in sorted order, and the count of the others."""
    sorted_names = sorted(map(str, names))
    omitted_count = len(sorted_names) - MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(sorted_names[:MAX_LISTED_ITEMS]) + suffix


def escape_csv_formula(value: object) -> str:
    """Return `value` as text, with a leading quote if a spreadsheet would run it as a formula."""
    text = str(value)
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_PREFIXES) else text
