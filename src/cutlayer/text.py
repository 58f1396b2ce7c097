"""Users' text, made safe for the places that would otherwise run it."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> inert("=1+1"), inert("plain"), inert(-1)
    ("'=1+1", 'plain', -1)
    """
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    r"""On one line, and with nothing that a terminal would obey.

    >>> printable("a\x1b[2J\nb")
    'a?[2J?b'
    """
    return "".join(mark if mark.isprintable() else "?" for mark in text)


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()
