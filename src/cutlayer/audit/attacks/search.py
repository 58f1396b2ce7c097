"""Searching for inputs that lower a loss. Each copy of the stack has a loss of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlayer.audit.attacks.public import Format, Tick
from cutlayer.engines.optimizer import Learner, Optimizer

Loss = Callable[[float], Tensor]
"""Is told how much of the search is done, from 0 to 1."""

_CUTS = (3 / 8, 5 / 8, 7 / 8)
_RESTART = 60


def by_adam(
    loss: Loss, leaves: Sequence[Tensor], form: Format, steps: int, tick: Tick, signed: bool
) -> None:
    """Steps of 0.1, cut tenfold three times. The first leaf is the inputs, which stay in range."""
    adam, values = Optimizer("adam"), {str(i): leaf.data for i, leaf in enumerate(leaves)}
    learner: Learner = adam.start(values, values, 0)
    for step in range(steps):
        found = torch.autograd.grad(loss(step / steps).sum(), list(leaves), materialize_grads=True)
        gradients = [(g.sign() if signed else g).nan_to_num() for g in found]
        lr = 0.1 ** (1 + sum(step >= cut * steps for cut in _CUTS))
        adam.step(learner, dict(zip(values, gradients, strict=True)), lr)
        values["0"].clamp_(form.low, form.high)
        tick()


def by_lbfgs(loss: Loss, leaves: Sequence[Tensor], form: Format, steps: int, tick: Tick) -> None:
    """It starts afresh now and then, back in range, since a ReLU's kinks stall its line search."""
    evaluations = 0

    def evaluated() -> Tensor:
        nonlocal evaluations
        total, evaluations = loss(evaluations / steps).sum(), evaluations + 1
        gradients = torch.autograd.grad(total, list(leaves), materialize_grads=True)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient.contiguous()
        tick()
        return total.detach()

    while evaluations < steps:
        most = min(_RESTART, steps - evaluations)
        limits: Any = {
            "max_iter": most,
            "max_eval": most,
            "tolerance_grad": 0,
            "tolerance_change": 0,
        }
        torch.optim.LBFGS(leaves, line_search_fn="strong_wolfe", **limits).step(evaluated)
        leaves[0].data.nan_to_num_().clamp_(form.low, form.high)
