"""This module drafts a schema from a table's rows, for a person to replace by public knowledge."""

import math
from collections.abc import Iterator
from datetime import date
from typing import Any

import polars as pl
import tomli_w

from cutlayer.data.schema import FORMAT
from cutlayer.data.source import Source
from cutlayer.data.tables.encoding import MOST_CATEGORIES, kind_of
from cutlayer.data.tables.identifiers import looks_like_id
from cutlayer.data.tables.roles import is_free_text
from cutlayer.errors import InputError
from cutlayer.tasks import takes

_MOST_CODES = 20  # of a numeric label, that are taken for classes
_HEADER = """\
# DRAFT. This data dictionary was made from the rows, so it gives away something of them: their
# extremes, their rare categories, and which columns have gaps. It counts as public only once each
# entry has been replaced by public knowledge, such as a codebook's ranges and codes.
#
# Numbers and dates are scaled to [-1, 1] by their range, and clamped to it. If a column's numbers
# are codes, list them as categories. With missing = true, one more feature marks a missing cell.
"""


def draft_schema(source: Source, loss: str) -> str:
    if not source.form or not (source.form.outcomes or source.train.table is not None):
        raise InputError(
            f"{source.train.origin} is not a table. A schema for other data is the two lines "
            f"format = {FORMAT} and label.classes = [...]."
        )
    return "\n".join([_HEADER, _toml({"format": FORMAT}), *_sections(source, loss)])


def _sections(source: Source, loss: str) -> Iterator[str]:
    rows, form = source.usable_rows, source.form
    if form and form.label and not form.time:
        yield _label(pl.Series(form.label, source.train.y[rows]), source.labelled, loss)
    if source.train.table is None:
        return
    sizes = [*(source.files or {}).values()]
    used = [*source.train.table.columns, *(form.outcomes if form else ())]
    yield from (_left_out(name) for name in source.inferred_columns if name not in used)
    for column in source.train.table:
        if looks_like_id(column, sizes) or _is_personal(column):
            yield _left_out(column.name)
        else:
            yield _toml({"columns": {column.name: _entry(column[rows])}})


def _left_out(name: str) -> str:
    heading = _toml({"columns": {name: {}}})
    return f"# This looks like an identifier or free text, so it is left out.\n# {heading}"


def _is_personal(column: pl.Series, most: int = MOST_CATEGORIES) -> bool:
    """Tell whether listing its values would come close to listing the rows."""
    if kind_of(column) != "category":
        return False
    distinct = column.drop_nulls().n_unique()
    is_text = is_free_text(column.to_frame(), column.name)
    return is_text or distinct > min(most, max(2, column.count() / 2))


def _label(labels: pl.Series, is_class: bool, loss: str) -> str:
    if _is_personal(labels, len(labels)):
        return "# The label looks like an identifier or free text. List its classes.\n# [label]\n"
    is_code = labels.dtype.is_integer() and labels.n_unique() <= _MOST_CODES
    if is_class or kind_of(labels) == "category" or (is_code and not takes(loss, "numbers")):
        classes = sorted(labels.unique(), key=lambda own: own.lower() if own == str(own) else own)
        return _toml({"label": {"classes": classes}})
    return _toml({"label": {"range": _rounded_out(labels)}})


def _entry(column: pl.Series) -> dict[str, Any]:
    known, entry = column.drop_nulls().sort(), dict[str, Any]()
    if kind_of(column) == "category":
        entry["categories"] = known.unique(maintain_order=True).to_list()
    elif kind_of(column) == "date":
        entry["range"] = [date(known[0].year, 1, 1), date(known[-1].year, 12, 31)]
    else:
        entry["range"] = _rounded_out(known)
    return entry | ({"missing": True} if column.has_nulls() else {})


def _rounded_out(numbers: pl.Series) -> list[float]:
    """Widen the extremes to multiples of the greatest power of ten within their span.

    >>> _rounded_out(pl.Series([29, 77])), _rounded_out(pl.Series([0.12, 0.58]))
    ([20, 80], [0.1, 0.6])
    """
    low, high = numbers.sort()[[0, -1]]
    if low == high:
        low, high = min(0, low), max(1, high)
    power = math.floor(math.log10(high - low))
    ends = math.floor(low / 10**power), math.ceil(high / 10**power)
    return [end * 10**power if 0 <= power < 15 else float(f"{end}e{power}") for end in ends]


def _toml(content: dict[str, Any]) -> str:
    """Write each list on one line. The writer escapes every line break inside a text."""
    text = tomli_w.dumps(content, indent=0)
    return text.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")
