"""What `cutlayer bounds` adds to a stability run."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from cutlayer.errors import InputError
from cutlayer.experiment import Experiment
from cutlayer.models import Weights
from cutlayer.stability.applied import BOUNDS, Bound
from cutlayer.stability.evidence import Evidence, gather
from cutlayer.stability.measurement import Measurement
from cutlayer.stability.tracking import require_room_for_problem
from cutlayer.training import Observer, RunFolder
from cutlayer.training.checkpoint import Progress
from cutlayer.training.evaluation import ask_clients
from cutlayer.training.loop import first_progress
from cutlayer.training.setup import Setup


class Bounding(Measurement):
    def check(self, setup: Setup) -> None:
        super().check(setup)
        if not _outside_the_theory(setup):
            require_room_for_problem(setup)

    def is_done(self, experiment: Experiment, summary: dict[str, Any]) -> bool:
        return super().is_done(experiment, summary) and "bounds" in summary

    def finish(
        self,
        setup: Setup,
        progress: Progress,
        summary: dict[str, Any],
        folder: RunFolder,
        observer: Observer,
    ) -> dict[str, Any]:
        summary = super().finish(setup, progress, summary, folder, observer)
        model = progress.output
        trivial, constants = _trivial_bounds(setup, model), {}
        if reason := _outside_the_theory(setup):
            found = {
                apply.__name__: _entry(Bound("not applicable", reason), {}) for apply in BOUNDS
            }
        else:
            evidence = gather(setup, model, observer)
            constants = {name: asdict(constant) for name, constant in evidence.constants.items()}
            trivial["optimality_gap"] = evidence.value("gap0")
            found = {apply.__name__: _applied(apply, evidence, trivial) for apply in BOUNDS}
        for entry in found.values():
            entry["exceeded"] = (
                entry["stability"] is not None and entry["stability"] < summary["interval"][0]
            )
        added: dict[str, Any] = _finite(
            {"bounds": found, "trivial_bounds": trivial, "constants": constants}
        )
        return summary | added


def _outside_the_theory(setup: Setup) -> str | None:
    network, link = setup.job.network, setup.experiment.link
    if not setup.method.has_bounds:
        return f"No bound is known for {setup.experiment.method.name}."
    if link.update_clip or (setup.job.split and link.changes_the_cut):
        return "The bounds are for exact gradients, which this link changes."
    if setup.context.adaptive_rule:
        return (
            "The bounds need weights that are fixed before the batches are drawn, and AFLAM's "
            "follow the updates. With method.cap = 1 it is FedAvg, which has bounds."
        )
    if setup.job.optimizer.moments:
        return "The bounds are for plain SGD, without momentum or Adam."
    if network.inventory.buffers or network.has_batch_norm:
        return "The bounds need each row's loss to depend on that row alone, so no batch norm."
    if network.draws:
        return "The bounds' constants cannot be measured for a model that draws, as dropout does."
    return None


def _trivial_bounds(setup: Setup, model: Weights) -> dict[str, float]:
    """A bound above these says nothing: two runs that each move as far as this one did, in
    opposite directions, and a gap as large as the untrained model's whole loss."""
    start = first_progress(setup)
    moved = sum(
        float((model[n] - start.output[n]).square().sum())
        for n in setup.job.network.inventory.trainable
    )
    losses = [scores.losses for scores in ask_clients(setup, "holdout", start).values()]
    return {"stability": 4 * moved, "gen": float(np.concatenate(losses).mean())}


def _applied(
    apply: Callable[[Evidence, int], Bound], evidence: Evidence, trivial: dict[str, float]
) -> dict[str, Any]:
    def after(rounds: int) -> Bound:
        try:
            return apply(evidence, rounds)
        except InputError as refusal:
            return Bound("not applicable", " ".join(refusal.faults))

    entry = _entry(after(evidence.setup.experiment.train.rounds), trivial)
    if entry["stability"] is not None:
        entry["by_round"] = [[rounds, after(rounds).stability] for rounds in evidence.ledger]
    return entry


def _entry(bound: Bound, trivial: dict[str, float]) -> dict[str, Any]:
    entry = asdict(bound)
    vacuous = [
        key for key, most in trivial.items() if entry[key] is not None and entry[key] >= most
    ]
    return (
        {key: entry[key] for key in entry if key != "details"}
        | {"vacuous": vacuous}
        | bound.details
    )


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a bound that overflows is null, and listed as vacuous."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
