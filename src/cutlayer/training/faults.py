"""This module has a simulation's clients fail to report, or attack."""

from dataclasses import replace

import numpy as np

from cutlayer.config import Experiment
from cutlayer.engines.job import Attack, Job
from cutlayer.errors import InputError
from cutlayer.sampling import Visit, draws


def reporting(visits: list[Visit], dropout: float) -> list[Visit]:
    """Drop each visit by a draw of its own. One always stays, so that a round is never empty."""
    if not dropout:
        return visits
    drawn = [float(draws.uniform((*visit.key, "reports"), 1)[0]) for visit in visits]
    least = min(dropout, max(drawn))
    return [visit for visit, own in zip(visits, drawn, strict=True) if own >= least]


def with_attackers(experiment: Experiment, job: Job) -> Job:
    """Make the first clients by name attackers. Names that are numbers are ordered as numbers."""
    faults, federation = experiment.faults, job.federation
    if not faults.attackers:
        return job
    if faults.attackers > len(federation.clients):
        raise InputError(
            f"faults.attackers is {faults.attackers}, but there are only "
            f"{len(federation.clients)} clients."
        )
    names = sorted(federation.clients, key=lambda n: (n.isdecimal() * len(n), n))[
        : faults.attackers
    ]
    job = replace(job, attack=Attack(faults.attack, frozenset(names)))
    if faults.attack != "label-flip":
        return job
    rows = federation.rows
    if federation.target_kind != "classes" or rows.items:
        raise InputError(
            'faults.attack: "label-flip" needs one class for each row, and no random Dataset.'
        )
    y, flipped = rows.y.clone(), np.concatenate([federation.clients[name].train for name in names])
    y[flipped] = len(federation.classes) - 1 - y[flipped]
    return replace(job, federation=replace(federation, rows=replace(rows, y=y)))
