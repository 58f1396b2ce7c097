"""The `[data]` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cutlayer.experiment.section import Count, Positive, Section, Share, Text, Whole

NAMED_SETS = ("digits", "breast-cancer", "mnist", "fashion-mnist", "usps", "cifar10")
_AFTER_READING = {
    "holdout",
    "validation",
    "clients",
    "partition",
    "alpha",
    "shards_per_client",
    "imbalance",
    "rows_per_client",
    "compare",
    "leave_one_site_out",
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Column = Text | Whole  # a name, or a 0-based index
Columns = Annotated[list[Column], BeforeValidator(_listed)]
Value = str | int | float
Pair = Annotated[list[Value], Field(min_length=2, max_length=2)]


class DataSettings(Section):
    source: Text
    test: Text | None = None
    holdout: Share | None = None
    validation: Share = 0.0
    clients: Count | None = None
    partition: Literal["iid", "dirichlet", "shards", "files", "column"] | None = None
    alpha: Positive = 0.5
    shards_per_client: Count = 2
    imbalance: Annotated[float, Field(ge=1)] = 1.0
    rows_per_client: Count | None = None

    label: Column | None = None
    relabel: list[Pair] | None = None
    ignore: Columns | None = None
    categorical: Columns | None = None
    site: Column | None = None
    group: Column | None = None
    text: Column | None = None
    columns: list[Text] | None = None
    header: bool | None = None
    missing: Annotated[list[Value], BeforeValidator(_listed)] | None = None
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    decimal: Literal[".", ","] | None = None
    sheet: Column | None = None
    compare: bool | None = None
    leave_one_site_out: bool | None = None

    image_size: Annotated[Count, Field(le=4096)] | None = None

    @property
    def reading(self) -> str:
        """The same for two settings under which the source is read alike."""
        return self.model_dump_json(exclude=_AFTER_READING)
