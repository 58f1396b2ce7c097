"""This module describes how cells become features, for a reader that has no cutlayer."""

from typing import Any

from cutlayer.config import DataSettings
from cutlayer.data.source import Form
from cutlayer.data.tables import cells
from cutlayer.data.tables.encoding import Encoding


def described_table(form: Form, encoding: Encoding, settings: DataSettings) -> dict[str, Any]:
    """List the columns in the order of their features."""
    columns = []
    for name, column in encoding.columns.items():
        own = {"categories"} if column.kind == "category" else {"mean", "scale"}
        entry = {"name": name} | column.model_dump(include={"kind", "flags_missing", *own})
        columns.append(entry | {"missing": cells.markers_of(name, settings.missing)})
    return {
        "columns": columns,
        "features": [list(feature) for feature in encoding.features],
        "limit": 1 if encoding.from_schema else 1e30,
        "missing": list(cells.MISSING),
        "missing_unless_category": list(cells.NO_NUMBER),
        "decimal": settings.decimal,
        **described_layout(form),
    }


def described_layout(form: Form) -> dict[str, Any]:
    return {"layout": form.columns, "outcomes": form.outcomes}
