"""The one place that knows methods by name."""

from collections.abc import Iterator

from cutlayer.errors import unknown_choice
from cutlayer.experiment import Experiment, Fault
from cutlayer.methods import dsgd, fedavg, sequential, sfl_v2
from cutlayer.methods.method import Method, Placement

METHODS = {
    "ssl": Method(sequential.train_round, Placement.SPLIT, aggregates=False),
    "sfl-v1": Method(fedavg.train_round, Placement.SPLIT),
    "sfl-v2": Method(
        sfl_v2.train_round,
        Placement.SPLIT,
        sfl_v2.start,
        has_bounds=False,
        parts_held=sfl_v2.fronts_held,
    ),
    "fedavg": Method(fedavg.train_round, Placement.WHOLE),
    "dsgd": Method(
        dsgd.train_round,
        Placement.WHOLE,
        dsgd.start,
        aggregates=False,
        has_bounds=False,
        parts_held=dsgd.models_held,
        traffic=dsgd.traffic,
    ),
    "central": Method(
        sequential.train_round, Placement.POOLED, aggregates=False, traffic=lambda *_: (0, 0)
    ),
}


def method_faults(experiment: Experiment) -> Iterator[Fault]:
    name, train = experiment.method.name, experiment.train
    if name not in METHODS:
        yield Fault(("method.name",), unknown_choice("method.name", name, METHODS))
    aggregates = name not in METHODS or METHODS[name].aggregates
    if aggregates and train.aggregation == "unbiased" and train.sampling != "uniform":
        yield Fault(
            (),
            'train.aggregation = "unbiased" holds only for train.sampling = "uniform". '
            "Change one of them.",
        )
