"""The `[compare]` section: how a sweep judges its cells."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from cutlayer.errors import unknown_choice
from cutlayer.experiment.section import Count, Section, Text
from cutlayer.experiment.validation import invalid_value

COMPARE = "compare."


class CompareSettings(Section):
    score: Literal["accuracy", "balanced_accuracy", "auc", "loss"] | None = None
    baseline: Text | None = None
    tuning_seeds: Count = 1


COMPARE_KEYS = tuple(COMPARE + name for name in CompareSettings.model_fields)


def read_compare(flat: Mapping[str, Any]) -> tuple[CompareSettings, list[str]]:
    """The settings, and the faults."""
    given = [key for key in flat if key.startswith(COMPARE)]
    faults = [unknown_choice("compare", k, COMPARE_KEYS) for k in given if k not in COMPARE_KEYS]
    known = {key.removeprefix(COMPARE): flat[key] for key in given if key in COMPARE_KEYS}
    try:
        return CompareSettings.model_validate(known), faults
    except ValidationError as error:
        for details in error.errors():
            faults.append(
                invalid_value(f"{COMPARE}{details['loc'][0]}", details["input"], [details])
            )
        return CompareSettings(), faults
