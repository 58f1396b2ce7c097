"""The source that the settings name, or that the caller handed over."""

from collections.abc import Mapping
from dataclasses import replace

from cutlayer.data.in_memory import Data, source_from_objects
from cutlayer.data.source import Source
from cutlayer.data.sources import load_source
from cutlayer.errors import InputError, missing_object
from cutlayer.experiment import AT_SITES, IN_MEMORY, DataSettings


def read_source(
    settings: DataSettings, data: Data | Mapping[str, Data] | None, test: Data | None
) -> Source:
    if settings.source == AT_SITES:
        raise InputError(
            f"data.source: {AT_SITES} stands for rows that real sites hold. "
            "Use cutlayer serve, or set data.source."
        )
    if settings.source != IN_MEMORY:
        test_files = None if settings.test == IN_MEMORY else settings.test
        loaded = load_source(settings.source, test_files, settings)
    elif data is None:
        raise missing_object("data.source", "data")
    else:
        loaded = source_from_objects(data, "data")
        if settings.test not in (None, IN_MEMORY):
            other = load_source(str(settings.test), None)
            loaded = replace(loaded, test=other.test or other.train)
    if settings.test != IN_MEMORY:
        return loaded
    if test is None:
        raise missing_object("data.test", "test")
    return replace(loaded, test=source_from_objects(test, "test").train)
