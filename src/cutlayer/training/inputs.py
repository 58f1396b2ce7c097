"""The data and the model that the settings name, or that the caller handed over."""

from collections.abc import Iterator, Mapping

from torch import nn

from cutlayer import draws
from cutlayer.data import Data, Federation, Source, read_source, source_faults
from cutlayer.errors import InputError, missing_object
from cutlayer.experiment import IN_MEMORY, DataSettings, Experiment, Fault, ModelSettings
from cutlayer.methods.registry import method_faults
from cutlayer.models import build_module, copy_module, model_faults
from cutlayer.training.luggage import Luggage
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
        self._read: dict[str, Source] = {}
        self._luggage: Luggage | None = None

    @property
    def settings(self) -> dict[str, str]:
        """The settings that the objects take the place of."""
        given = {"data.source": self._data, "data.test": self._test, "model.name": self._model}
        return {key: IN_MEMORY for key, value in given.items() if value is not None}

    def source(self, settings: DataSettings) -> Source:
        if settings.reading not in self._read:
            self._read.clear()
            self._read[settings.reading] = read_source(settings, self._data, self._test)
        return self._read[settings.reading]

    def packed(self, experiment: Experiment, shares_disk: bool) -> "Inputs":
        """All that another process needs for this experiment, or one that reads the same files."""
        packed = Inputs(model=self._model)
        packed._read = {experiment.data.reading: self.source(experiment.data)}
        packed._luggage = None if shares_disk else Luggage.of(experiment.model)
        return packed

    def located(self, settings: ModelSettings) -> ModelSettings:
        """With the paths that the model's files have on this machine."""
        return self._luggage.located(settings) if self._luggage else settings

    def module(self, settings: ModelSettings, federation: Federation, seed: int) -> nn.Module:
        """A model that nobody else holds."""
        draws.seed_globals((seed, "model"))
        if settings.name != IN_MEMORY:
            return build_module(self.located(settings), federation.rows.shape, federation.outputs)
        if self._model is None:
            raise missing_object("model.name", "model")
        return copy_module(self._model)
