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


def aggregate(
    model: Weights, results: Iterable[Trained], visits: Sequence[Visit], context: Context
) -> Weights:
    """Float buffers take the plain weighted mean, since a longer step could make a variance
    negative. Integer buffers take the maximum."""
    share = shares([visit.client for visit in visits], context)
    active = sum(share.values())
    step = {
        "renormalised": 1.0,
        "partial": active,
        "unbiased": active * len(context.sizes) / len(visits),
    }[context.experiment.train.aggregation]

    totals: Weights = {}
    for trained in results:
        mix = torch.tensor([share[name] / active for name in trained.clients], dtype=torch.float64)
        for name, stack in trained.weights.items():
            if not stack.is_floating_point():
                part = stack.amax(dim=0)
                totals[name] = totals[name].maximum(part) if name in totals else part
                continue
            changes = stack if name in context.buffers else stack - model[name]
            part = torch.tensordot(mix.to(stack), changes, dims=1)
            totals[name] = totals[name].add_(part) if name in totals else part
    return {
        name: totals[name] if name in context.buffers else old.add(totals[name], alpha=step)
        for name, old in model.items()
    }
