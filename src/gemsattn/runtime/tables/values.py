"""Numbers, flags, names and ranges as people type them. What could mean two things is refused."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence

from .yaml_nodes import Node

LARGEST = 10**12
_NULLS = ("", "~", "null", "none")
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# No leading zero: 010 is eight in YAML 1.1, and [1,024] is a list of two. No third decimal: 1.000 may be a thousand.
_WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9](?:_?[0-9]){0,30}))(?:\.00?)?")
_AMBIGUOUS_NUMBER = re.compile(r"0[0-9]+|[0-9]{1,3}(?:[,.'\s][0-9]{3})+")


def is_null(node: Node) -> bool:
    return node.word in _NULLS


def nearest(word: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, n=1)), None)


def number(node: Node, key: str, allowed: Collection[int], expected: str) -> int:
    word = node.word or ""
    if (match := _WHOLE_NUMBER.fullmatch(word)) and (value := int(match[1])) in allowed:
        return value
    if _AMBIGUOUS_NUMBER.fullmatch(word):
        raise node.fault(f"{key}: {node} is ambiguous; write numbers without leading zeros or thousands separators")
    raise node.fault(f"{key} must be {expected}, got {node}")


def count(node: Node, key: str, low: int = 0, high: int = LARGEST) -> int:
    return number(node, key, range(low, high + 1), f"a whole number from {low} to {high}")


def flag(node: Node, key: str) -> bool:
    value = _FLAGS.get(node.word or "")
    if value is None:
        raise node.fault(f"{key} must be true or false, got {node}")
    return value


def name(node: Node, key: str, known: Sequence[str], canonical: Callable[[str], str | None] = str) -> str:
    word = node.word or ""
    if (found := canonical(word)) is not None and found in known:
        return found
    message = f"{key} must be one of {', '.join(known)}, got {node}"
    if "," in word:
        message += "; a list needs brackets"
    elif close := nearest(word, known):
        message += f"; did you mean {close!r}?"
    raise node.fault(message)


def names(node: Node, key: str, known: Sequence[str], canonical: Callable[[str], str | None] = str) -> tuple[str, ...]:
    """Reads one name or a list of them, and returns them in the order of `known`."""
    items = node.content if isinstance(node.content, list) else [node]
    chosen = {name(item, key, known, canonical) for item in items}
    return tuple(each for each in known if each in chosen)


def span(node: Node, key: str) -> tuple[int, int | None]:
    """Reads a number or `[low, high]` as an inclusive range. A high of `None` leaves it open."""
    ends = node.content
    if isinstance(ends, str) and not is_null(node) and not re.search(r"[0-9]\s*(?:-|:|\.\.|to|, )\s*[0-9]", ends):
        value = count(node, key)
        return value, value
    if not isinstance(ends, list) or len(ends) != 2:
        raise node.fault(f"{key} must be a number, [low, high] or [low, null], got {node}")
    low = 0 if is_null(ends[0]) else count(ends[0], key)
    high = None if is_null(ends[1]) else count(ends[1], key)
    if high is not None and low > high:
        raise node.fault(f"{key} is an empty range: {low} is above {high}")
    return low, high
