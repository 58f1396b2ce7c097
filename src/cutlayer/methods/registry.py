"""The one place that knows methods by name."""

from collections.abc import Iterator

from cutlayer.errors import unknown_choice
from cutlayer.experiment import Experiment, Fault
from cutlayer.methods import creff, dsgd, fedavg, fedbn, fedprox, sequential, sfl_v2
from cutlayer.methods.method import Method, Placement

METHODS = {
    "ssl": Method(
        sequential.train_round, Placement.SPLIT, aggregates=False, side_by_side=False, at_sites=True
    ),
    "sfl-v1": Method(fedavg.train_round, Placement.SPLIT, at_sites=True),
    "sfl-v2": Method(
        sfl_v2.train_round,
        Placement.SPLIT,
        sfl_v2.start,
        side_by_side=False,
        shares_server=True,
        has_bounds=False,
        parts_held=sfl_v2.fronts_held,
        at_sites=True,
    ),
    "fedavg": Method(fedavg.train_round, Placement.WHOLE, at_sites=True),
    "fedprox": Method(
        fedprox.train_round,
        Placement.WHOLE,
        has_bounds=False,
        correction=fedprox.correction,
        at_sites=True,
    ),
    "fedbn": Method(
        fedbn.train_round,
        Placement.WHOLE,
        fedbn.start,
        fedbn.check,
        has_bounds=False,
        traffic=fedbn.traffic,
        own_tensors=fedbn.own_tensors,
        with_own_tensors=fedbn.with_own_tensors,
        at_sites=True,
    ),
    "creff": Method(
        creff.train_round,
        Placement.WHOLE,
        creff.start,
        creff.check,
        reads_every_row=True,
        has_bounds=False,
        server_bytes=creff.server_bytes,
    ),
    "aflam": Method(
        fedavg.train_round, Placement.WHOLE, weighting="aflam-parameter", at_sites=True
    ),
    "aflam-client": Method(
        fedavg.train_round, Placement.WHOLE, weighting="aflam-client", at_sites=True
    ),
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
        sequential.train_round,
        Placement.POOLED,
        aggregates=False,
        side_by_side=False,
        traffic=lambda *_: (0, 0),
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
