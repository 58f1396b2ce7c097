"""The `[model]` section."""

from typing import Annotated, Literal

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
    task: Literal["text-classification", "language-model", "image-classification"] | None = None
    max_tokens: Annotated[Count, Field(ge=4)] | None = None
    lora: Count | None = None
    lora_alpha: Count | None = None
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = None
