"""All that the bounds are computed from: the run's shape, its constants and its ledger."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cutlayer.bounds import Ledger, Stability
from cutlayer.bounds.estimators import (
    Constant,
    Problem,
    estimate_constants,
    gradient_norms,
    softmax_ceilings,
)
from cutlayer.methods.aggregation import coefficients
from cutlayer.models import Weights, first_twin
from cutlayer.plan import POOLED
from cutlayer.stability.cohort import Values
from cutlayer.stability.tracking import problem_of, tracked_rounds
from cutlayer.training import Observer
from cutlayer.training.setup import Setup

_MOST_MARKS = 40
# A network's constants come from a sample: each row costs a gradient of its own.
_CHECKPOINTS, _NETWORK_CHECKPOINTS, _NETWORK_ROWS = 10, 4, 1000


@dataclass(frozen=True)
class Evidence:
    setup: Setup
    algorithm: Any  # as the formulas name it
    sizes: list[int]
    active: int
    rates: Values | None  # (round, step), unless visits are in epochs
    linear: bool
    constants: dict[str, Constant]
    ledger: dict[int, Stability]  # after some of the rounds, the last among them
    mean_squares: Values | None  # (round, step): of the rows' gradient norms

    def value(self, name: str) -> float:
        return self.constants[name].value


def gather(setup: Setup, model: Weights, observer: Observer) -> Evidence:
    """`model` is the run's output."""
    train, job, problem = setup.experiment.train, setup.job, problem_of(setup)
    sizes = {POOLED: setup.context.total_rows} if job.pooled else dict(setup.context.sizes)
    algorithm = _algorithm(setup)
    tracked, checkpoints = [], [job.network.start()]
    kept = _spread(train.rounds, _CHECKPOINTS if problem.linear else _NETWORK_CHECKPOINTS)
    for number, one in enumerate(tracked_rounds(setup, problem, observer), start=1):
        tracked.append(one.work)
        checkpoints += [one.model] * (number in kept)
    if train.output != "last":
        checkpoints.append(first_twin(model))
    constants = _constants(setup, problem, checkpoints)

    curvature = {name: constants[name].value for name in ("kappa", "beta")}
    ledger, marks = Ledger(algorithm=algorithm, sizes=sizes, **curvature), {}
    wanted = _spread(train.rounds, _MOST_MARKS)
    for number, work in enumerate(tracked, start=1):
        if setup.method.aggregates:
            shares = coefficients([str(one.client) for one in work], setup.context)
            work = [replace(one, share=shares[str(one.client)]) for one in work]
        weighted = train.output == "weighted"
        ledger.add_round(work, (train.k0 + number * train.local_work) ** 2 if weighted else 1.0)
        if number in wanted:
            marks[number] = ledger.stability()

    rates = squares = None
    if not train.local_epochs:
        rates = np.array([work[0].eta for work in tracked])
        squares = np.array(
            [np.mean([_mean_squares(w.grad_norms) for w in work], 0) for work in tracked]
        )
    shape = list(sizes.values()), len(tracked[0]), rates
    return Evidence(setup, algorithm, *shape, bool(problem.linear), constants, marks, squares)


def _algorithm(setup: Setup) -> Any:
    if not setup.method.aggregates:
        return "ssl"
    return "sfl" if setup.experiment.train.aggregation == "partial" else "sfl_renormalised"


def _spread(rounds: int, count: int) -> set[int]:
    return set(np.ceil(np.arange(1, count + 1) * rounds / count).astype(int).tolist())


def _mean_squares(norms: Any) -> list[float]:
    return [float(np.mean(np.square(batch))) for batch in norms]


def _constants(setup: Setup, problem: Problem, checkpoints: list[Weights]) -> dict[str, Constant]:
    train, federation = setup.experiment.train, setup.job.federation
    batch = None if train.batch_size == "full" else int(train.batch_size)
    most_rows, seed = None if problem.linear else _NETWORK_ROWS, setup.experiment.seed
    constants = estimate_constants(
        problem, checkpoints, batch_size=batch, most_rows=most_rows, seed=seed
    )
    if not problem.linear:
        return constants
    held_out = [(len(c.train), c.holdout) for c in federation.clients.values() if len(c.holdout)]
    with torch.no_grad():
        norms = [
            gradient_norms(problem, checkpoints[-1], *federation.rows.take(rows))
            for _, rows in held_out
        ]
    fresh = np.average(_mean_squares(norms), weights=[size for size, _ in held_out])
    constants["g2_out"] = Constant(float(fresh), "estimated", "either", "on the held-out rows")
    if train.loss == "cross-entropy":
        ceilings = softmax_ceilings(problem, checkpoints[0], batch_size=batch)
        constants |= {f"{name}_ceiling": ceiling for name, ceiling in ceilings.items()}
    return constants
