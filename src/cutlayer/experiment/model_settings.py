"""The `[model]` section."""

from pydantic import Field

from cutlayer.experiment.section import Count, Section, Share, Text


class ModelSettings(Section):
    name: Text | None = None
    hidden: list[Count] = Field(default=[200, 200])
    width: Count | None = None
    dropout: Share = 0.0
    weights: Text | None = None
    cut: str | None = None
    tail: str | None = None
