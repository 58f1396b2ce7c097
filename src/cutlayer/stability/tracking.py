"""The run once more, a step at a time, for what the bounds need to know about it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutlayer import memory
from cutlayer.bounds import ClientWork
from cutlayer.bounds.estimators import Linear, Problem, gradient_norms
from cutlayer.engines import Trained
from cutlayer.engines.batched.native.recognition import layers_of
from cutlayer.engines.losses import row_losses
from cutlayer.models import Weights, first_twin
from cutlayer.plan import Visit
from cutlayer.training import Observer
from cutlayer.training.loop import first_progress, naming_round
from cutlayer.training.setup import Setup


def require_room_for_problem(setup: Setup) -> None:
    rows = setup.job.federation.rows
    needed = setup.context.total_rows * math.prod(rows.shape) * rows.dtype.itemsize
    memory.require(needed, "Estimating the bounds' constants", "Set data.rows_per_client.")


def problem_of(setup: Setup) -> Problem:
    job, linear = setup.job, None
    federation, layers = job.federation, layers_of(job.network.trace.whole)
    clients = [federation.rows.take(client.train) for client in federation.clients.values()]
    if layers and len(layers) == 1 and not layers[0].rectified:
        # A twin trains on a held-out row, so β must hold for those too.
        spare = (
            federation.rows.take(c.holdout)[0]
            for c in federation.clients.values()
            if len(c.holdout)
        )
        longest = max(float(x.flatten(1).double().square().sum(dim=1).max()) for x in spare)
        linear = Linear(layers[0].weight, layers[0].bias, setup.experiment.train.loss, longest)
    if job.pooled:
        clients = [federation.rows.take(job.pool)]

    def losses(weights: Weights, x: Any, y: Any) -> Any:
        return row_losses(job.loss, job.network.output(weights, x), y)

    return Problem(losses, clients, setup.experiment.train.weight_decay, linear)


@dataclass(frozen=True)
class TrackedRound:
    work: list[ClientWork]  # in training order
    model: Weights  # after it


def tracked_rounds(setup: Setup, problem: Problem, observer: Observer) -> Iterator[TrackedRound]:
    """Plain SGD has no state, so a visit is its steps one after another."""
    state, rounds = first_progress(setup).state, setup.experiment.train.rounds
    for index in range(rounds):
        engine: Any = _Stepping(setup, problem)
        with naming_round(index + 1):
            state = setup.method.round(
                state, setup.visits(index), replace(setup.context, engine=engine)
            )
        setup.context.engine.take_tally()
        observer.counted("gradient norms", index + 1, rounds)
        yield TrackedRound(engine.work, first_twin(state.model))


class _Stepping:
    """Stands in for the engine, and notes each row's gradient norm before each step."""

    def __init__(self, setup: Setup, problem: Problem) -> None:
        self._setup, self._problem, self.work = setup, problem, list[ClientWork]()

    def visit(self, visits: Sequence[Visit], start: Weights) -> Iterator[Trained]:
        job = self._setup.job
        for visit in visits:
            model, norms = start, []
            for step, (batch, rate) in enumerate(zip(visit.batches, visit.rates, strict=True)):
                x, y = job.federation.rows.take(job.stacked_rows([visit], step, 1)[0])
                norms.append(gradient_norms(self._problem, first_twin(model), x, y))
                one_step = replace(visit, batches=[batch], rates=[rate])
                (trained,) = self._setup.context.engine.visit([one_step], model)
                model = {name: stack[0] for name, stack in trained.weights.items()}
            self.work.append(ClientWork(visit.client, np.array(visit.rates), visit.batches, norms))
            yield trained
