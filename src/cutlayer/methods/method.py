"""A method is `start` and `round` over explicit state, and does not know where it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from cutlayer.engines import Engine, Optimizer
from cutlayer.experiment import Experiment
from cutlayer.models import Split, Weights
from cutlayer.plan import Visit


@dataclass(frozen=True)
class State:
    """All that passes from round to round. Every tensor has a leading twin axis.

    A round returns a new state and never changes the old one, so it can always be redone.
    """

    model: Weights
    server: Weights = field(default_factory=dict)  # whatever else the server keeps
    clients: Mapping[str, Weights] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    experiment: Experiment
    engine: Engine
    optimizer: Optimizer
    split: Split | None
    sizes: Mapping[str, int]  # each client's training rows
    buffers: frozenset[str]  # the tensors of the model that no optimiser trains

    @cached_property
    def total_rows(self) -> int:
        return sum(self.sizes.values())


class Placement(Enum):
    SPLIT = "clients run the front of the model"
    WHOLE = "clients run all of it"
    POOLED = "one client holds every row"


def _only_the_model(model: Weights, context: Context) -> State:
    return State(model)


@dataclass(frozen=True)
class Method:
    round: Callable[[State, Sequence[Visit], Context], State]
    placement: Placement
    start: Callable[[Weights, Context], State] = _only_the_model
    aggregates: bool = True
    has_bounds: bool = True  # its clients take whole-model steps, in turn or to be averaged
    parts_held: Callable[[Experiment], int] = lambda _: 1  # clients' parts in memory at once
    # A round's bytes up and down, where they are not what the engine counts for its calls.
    traffic: Callable[[State, Context], tuple[int, int]] | None = None
