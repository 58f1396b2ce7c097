"""The `[data]` section."""

from typing import Annotated, Literal

from pydantic import Field

from cutlayer.experiment.section import Count, Positive, Section, Share, Text

_SHARING_OUT = {
    "holdout",
    "validation",
    "clients",
    "partition",
    "alpha",
    "shards_per_client",
    "imbalance",
    "rows_per_client",
}


class DataSettings(Section):
    source: Text
    test: Text | None = None
    holdout: Share | None = None
    validation: Share = 0.0
    clients: Count | None = None
    partition: Literal["iid", "dirichlet", "shards", "files"] | None = None
    alpha: Positive = 0.5
    shards_per_client: Count = 2
    imbalance: Annotated[float, Field(ge=1)] = 1.0
    rows_per_client: Count | None = None

    @property
    def reading(self) -> str:
        """The same for two settings under which the source is read alike."""
        return self.model_dump_json(exclude=_SHARING_OUT)
