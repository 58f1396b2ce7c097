"""The data and the model that the settings name, or that the caller handed over."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from torch import nn

from cutlayer import draws
from cutlayer.data import Data, Federation, Source, load_source, source_faults, source_from_objects
from cutlayer.errors import InputError
from cutlayer.experiment import IN_MEMORY, Experiment, Fault, ModelSettings
from cutlayer.methods import method_faults
from cutlayer.models import build_module, copy_module, model_faults
from cutlayer.training.machine import device_faults


def settings_faults(experiment: Experiment) -> Iterator[Fault]:
    """The faults that the `experiment` package cannot see by itself."""
    yield from source_faults(experiment.data)
    yield from model_faults(experiment.model)
    yield from method_faults(experiment)
    yield from device_faults(experiment.train.device)


class Inputs:
    """Reads a source once, however many of a sweep's cells use it in a row."""

    def __init__(
        self,
        data: Data | Mapping[str, Data] | None = None,
        test: Data | None = None,
        model: nn.Module | None = None,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise InputError(f"model: should be an nn.Module, and is {type(model).__name__}.")
        self._data, self._test, self._model = data, test, model
        self.source = lru_cache(maxsize=1)(self._read)

    @property
    def settings(self) -> dict[str, str]:
        """The settings that the objects take the place of."""
        given = {"data.source": self._data, "data.test": self._test, "model.name": self._model}
        return {key: IN_MEMORY for key, value in given.items() if value is not None}

    def module(self, settings: ModelSettings, federation: Federation, seed: int) -> nn.Module:
        """A model that nobody else holds."""
        draws.seed_globals((seed, "model"))
        if settings.name != IN_MEMORY:
            return build_module(settings, federation.rows.shape, federation.outputs)
        if self._model is None:
            raise _missing("model.name", "model")
        return copy_module(self._model)

    def _read(self, source: str, test: str | None) -> Source:
        if source != IN_MEMORY:
            loaded = load_source(source, None if test == IN_MEMORY else test)
        elif self._data is None:
            raise _missing("data.source", "data")
        else:
            loaded = source_from_objects(self._data, "data")
            if test not in (None, IN_MEMORY):
                other = load_source(str(test), None)
                loaded = replace(loaded, test=other.test or other.train)
        if test != IN_MEMORY:
            return loaded
        if self._test is None:
            raise _missing("data.test", "test")
        return replace(loaded, test=source_from_objects(self._test, "test").train)


def _missing(key: str, argument: str) -> InputError:
    return InputError(
        f"{key}: {IN_MEMORY} stands for an object that was handed to the Python API. "
        f"Pass it again, as cutlayer.run(..., {argument}=...)."
    )
