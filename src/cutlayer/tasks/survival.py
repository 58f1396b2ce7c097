"""Survival analysis predicts a risk θ, the log of a row's hazard ratio, from censored times.

The loss is Cox's (1972) negative log partial likelihood over the number of events, with Efron's
rule for ties. For the l-th of the d events at one time, the term is log(R − (l/d)·D) − θ, where R
sums e^θ over the rows still at risk and D over those d. A risk set never leaves its batch, and so
never its client.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cutlayer.tasks.task import LOSS, Loss, Metric, NpArray, OutputBatch, Scores, Task

_BLOCK = 512  # rows, whose pairs with each other are compared one by one
_RISK_GROUPS, _CURVE_POINTS = ("low", "middle", "high"), 100


def _cox(output: Tensor, targets: Tensor) -> Tensor:
    """Return each row's term, scaled so that their mean is the loss."""
    times, order = targets[:, 0].sort(descending=True, stable=True)
    risk, events = output.reshape(-1)[order], targets[order, 1]
    _, group, sizes = times.unique_consecutive(return_inverse=True, return_counts=True)
    last = sizes.cumsum(0)[group] - 1
    at_risk = risk.logcumsumexp(dim=0)[last]

    def among_ties(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes)).index_add(0, group, values)[group]

    later_ties = events.cumsum(0)[last] - events.cumsum(0)
    removed = (
        later_ties / among_ties(events).clamp(min=1) * among_ties((risk - at_risk).exp() * events)
    )
    terms = events * (at_risk + (-removed * events).log1p() - risk)
    return terms[order.argsort()] * (len(risk) / events.sum().clamp(min=1))


def _concordance(risk: NpArray, times: NpArray, events: NpArray) -> tuple[NpArray, NpArray]:
    """Count for each event the rows that outlive it, and how many of those have a lower risk.

    By Harrell's rule, a row censored at the same time outlives it, and equal risks count a half.
    """
    ranks = 2 * np.unique(times, return_inverse=True)[1] + ~events
    order, concordant = np.argsort(-ranks, kind="stable"), np.zeros(len(risk))
    outliving = np.searchsorted(-ranks[order], -ranks)
    for start in range(0, len(risk), _BLOCK):
        block, longer = risk[order[start : start + _BLOCK]], np.sort(risk[order[:start]])
        rows = np.flatnonzero(events & (start < outliving) & (outliving <= start + _BLOCK))
        own, counted = risk[rows], start + np.arange(len(block)) < outliving[rows, None]
        near = ((1 + np.sign(own[:, None] - block)) * counted).sum(axis=1)
        concordant[rows] = (
            np.searchsorted(longer, own) + np.searchsorted(longer, own, "right") + near
        ) / 2
    return concordant, outliving * events


def _c_index(scores: Scores) -> Any:
    pairs = scores.columns["pairs"].sum()
    return scores.columns["concordant"].sum() / pairs if pairs else None


def _hazards(scores: Scores, weights: NpArray) -> tuple[NpArray, NpArray]:
    """Return the times of the events, and at each their number over the weight still at risk."""
    times, place = np.unique(scores.columns["time"], return_inverse=True)
    events = np.bincount(place, scores.columns["event"])
    at_risk = np.bincount(place, weights)[::-1].cumsum()[::-1]
    return times[events > 0], (events / at_risk)[events > 0]


def breslow_baseline(scores: Scores) -> dict[str, Any]:
    """Estimate one client's cumulative hazard at the risk `reference`, from its training rows."""
    reference = scores.columns["risk"].max()  # so that no exponential overflows
    times, hazards = _hazards(scores, np.exp(scores.columns["risk"] - reference))
    found = {"times": times.tolist(), "cumulative_hazard": hazards.cumsum().tolist()}
    return found | {"reference": float(reference), "last_time": float(scores.columns["time"].max())}


def chance_of_survival(
    baseline: Mapping[str, Any], risk: NpArray, times: Sequence[float]
) -> NpArray:
    """Return S(t) = exp(−H(t)·e^θ) as (row, time)."""
    hazards = np.array([0, *baseline["cumulative_hazard"]])[
        np.searchsorted(baseline["times"], times, "right")
    ]
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(np.exp(-np.exp(np.log(hazards) + risk[:, None] - baseline["reference"])))


class Survival(Task):
    name = "survival"
    targets = "survival"
    losses: ClassVar[Mapping[str, Loss]] = {"cox": Loss(_cox, _cox)}
    metrics = (LOSS, Metric("c_index", "C-index", _c_index))
    scored_together = True
    private_columns = ("risk", "time", "event")

    @property
    def has_row_losses(self) -> bool:
        return False

    def score(self, batches: Iterable[OutputBatch]) -> Scores:
        if not (batches := list(batches)):
            return Scores()
        risk = torch.cat([batch.output.reshape(-1) for batch in batches]).double().cpu()
        return _scores(risk, torch.cat([batch.targets for batch in batches]).double().cpu())

    def resampled(self, scores: Scores, rows: NpArray) -> Scores:
        """Count the pairs again. The rows keep their terms of the loss."""
        drawn = scores[rows]
        concordant, pairs = _concordance(*(drawn.columns[name] for name in self.private_columns))
        return Scores(drawn.losses, {**drawn.columns, "concordant": concordant, "pairs": pairs})

    def details(self, scores: Scores) -> dict[str, Any]:
        """Give the Kaplan-Meier curve of each third of the rows by their risk."""
        if "risk" not in scores.columns or len(scores) < len(_RISK_GROUPS):
            return {}
        risk, curves = scores.columns["risk"], []
        grid = np.linspace(0, scores.columns["time"].max(), _CURVE_POINTS + 1)
        edges = [-np.inf, *np.quantile(risk, [1 / 3, 2 / 3]), np.inf]
        for name, (low, high) in zip(_RISK_GROUPS, pairwise(edges), strict=True):
            if len(group := scores[(low < risk) & (risk <= high)]):
                times, hazards = _hazards(group, np.ones(len(group)))
                followed = grid[grid <= group.columns["time"].max()]
                alive = np.array([1, *np.cumprod(1 - hazards)])[
                    np.searchsorted(times, followed, "right")
                ]
                counts = {"rows": len(group), "events": int(group.columns["event"].sum())}
                curves.append(
                    {"risk": name, **counts, "times": followed.tolist(), "survival": alive.tolist()}
                )
        return {"kaplan_meier": curves}

    def guessing(self, scores: Scores) -> dict[str, float]:
        return {"c_index": 0.5}

    def preferred_metrics(self, skewed: bool) -> Sequence[str]:
        return ["c_index", "loss"]


def _scores(risk: Tensor, targets: Tensor) -> Scores:
    """Score rows that share their risk sets.

    The loss grows with the number of rows. So the rows' own losses, by which sets of rows are
    compared for the generalisation gap, are taken less those of a model that knows nothing.
    """
    terms, null = (_cox(own, targets).numpy() for own in (risk, torch.zeros_like(risk)))
    columns = {
        "risk": risk.numpy(),
        "time": targets[:, 0].numpy(),
        "event": targets[:, 1].numpy() > 0,
    }
    concordant, pairs = _concordance(*columns.values())
    return Scores(
        terms - null, columns | {"concordant": concordant, "pairs": pairs, "batch loss": terms}
    )
