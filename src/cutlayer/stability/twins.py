"""Which rows are replaced, by which, and when that first matters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutlayer import draws
from cutlayer.data import Federation
from cutlayer.draws import Indices
from cutlayer.training.setup import Setup


@dataclass(frozen=True)
class Twin:
    """The same run, with one training row replaced. Rows are indices into the federation's."""

    client: str
    row: int
    replacement: int


def draw_twins(federation: Federation, seed: int, count: int) -> list[Twin]:
    """No row is taken twice before every row has been. More twins begin with the same ones."""
    clients = [(name, own) for name, own in federation.clients.items() if len(own.holdout)]
    rows = np.concatenate([own.train for _, own in clients])
    owners = np.repeat(np.arange(len(clients)), [len(own.train) for _, own in clients])
    passes = range(-(-count // len(rows)))
    picks = np.concatenate([draws.permutation((seed, "twins", n), len(rows)) for n in passes])
    twins = []
    for pick, chance in zip(picks, draws.uniform((seed, "replacements"), count), strict=False):
        name, own = clients[owners[pick]]
        twins.append(Twin(name, int(rows[pick]), int(own.holdout[int(chance * len(own.holdout))])))
    return twins


def first_rounds(setup: Setup, twins: Sequence[Twin]) -> Indices:
    """The round in which each one's row is first drawn, or the number of rounds if it never is."""
    never, rows = setup.experiment.train.rounds, np.array([twin.row for twin in twins])
    if setup.method.reads_every_row:
        return np.zeros(len(twins), np.int64)
    first = np.full(len(twins), never)
    for index in range(never):
        visits = setup.visits(index)
        drawn = [setup.job.rows(visit, range(len(visit.batches)), 1)[0] for visit in visits]
        first[(first == never) & np.isin(rows, np.concatenate(drawn))] = index
        if first.max() < never:
            break
    return first
