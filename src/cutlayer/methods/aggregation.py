"""w ← w + Σ a_m Δ_m, summed as the clients' results arrive."""

from collections.abc import Iterable, Sequence

import torch

from cutlayer.engines import Trained
from cutlayer.methods.method import Context
from cutlayer.models import Weights
from cutlayer.plan import Visit


def shares(clients: Sequence[str], context: Context) -> dict[str, float]:
    """c_m: each client's part of the whole federation."""
    if context.experiment.method.weighting == "equal":
        return dict.fromkeys(clients, 1 / len(context.sizes))
    return {name: context.sizes[name] / context.total_rows for name in clients}


def coefficients(clients: Sequence[str], context: Context) -> dict[str, float]:
    """a_m, for these active clients."""
    share = shares(clients, context)
    factor = _reach(share, context) / sum(share.values())
    return {name: own * factor for name, own in share.items()}


def _reach(share: dict[str, float], context: Context) -> float:
    """Σ a_m: how far the model goes towards the active clients' mean."""
    active = sum(share.values())
    return {
        "renormalised": 1.0,
        "partial": active,
        "unbiased": active * len(context.sizes) / len(share),
    }[context.experiment.train.aggregation]


def aggregate(
    model: Weights, results: Iterable[Trained], visits: Sequence[Visit], context: Context
) -> Weights:
    """Float buffers take the plain weighted mean, since a longer step could make a variance
    negative. Integer buffers take the maximum."""
    share = shares([visit.client for visit in visits], context)
    active = sum(share.values())
    step = _reach(share, context)

    origins: Weights = {}
    totals: Weights = {}
    for trained in results:
        for name, stack in trained.weights.items():
            if name not in totals:
                # In the results' own memory layout, so that no sum has to transpose.
                origins[name] = torch.empty_like(stack[0]).copy_(model[name])
                totals[name] = torch.zeros_like(stack[0]) if stack.is_floating_point() else stack[0]
            if not stack.is_floating_point():
                totals[name] = totals[name].maximum(stack.amax(dim=0))
                continue
            changes = stack if name in context.buffers else stack - origins[name]
            for client, change in zip(trained.clients, changes, strict=True):
                totals[name].add_(change, alpha=share[client] / active)
    for name in model.keys() - context.buffers:
        totals[name] = origins[name].add_(totals[name], alpha=step)
    return {name: totals[name].contiguous() for name in model}
