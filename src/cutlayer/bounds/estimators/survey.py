"""Every client's loss and gradient moments at one model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cutlayer.bounds.arithmetic import Floats
from cutlayer.bounds.estimators.gradients import flat, moments
from cutlayer.bounds.estimators.problem import Problem, Rows, Weights


@dataclass(frozen=True)
class Survey:
    """The arrays have an entry for each client. Losses and slopes include the weight decay."""

    losses: Floats  # ℓ_m
    slopes: Floats  # ‖∇ℓ_m‖²
    variances: Floats  # σ_m², of one row's gradient
    loss: float  # ℓ
    slope: float  # ‖∇ℓ‖²
    zeta2: float
    g2: float  # the mean over the rows of ‖∇f₀‖²


def survey(problem: Problem, weights: Weights, sample: Sequence[Rows]) -> Survey:
    """`sample` holds each client's rows, or some of them drawn without replacement."""
    N, n = problem.sizes, np.array([len(x) for x, _ in sample])
    p = N / N.sum()
    point = flat([tensor.detach() for tensor in weights.values()])
    pull, overall = problem.weight_decay * point, torch.zeros_like(point)
    measured = []
    for share, rows in zip(p.tolist(), sample, strict=True):
        loss, gradient, row_square = moments(problem, weights, *rows)
        overall += share * gradient
        measured.append((loss, row_square, _square(gradient), _square(gradient + pull)))
    losses, row_squares, undecayed, slopes = np.array(measured).T
    losses = losses + (pull @ point).item() / 2

    # The square of a sampled mean is too large by that mean's variance, which would swamp ζ².
    spread = np.maximum(0, row_squares - undecayed) * n / np.maximum(n - 1, 1)
    error = (1 - n / N) * spread / n
    zeta2 = p @ (undecayed - error) - (_square(overall) - p**2 @ error)
    return Survey(
        losses=losses,
        slopes=np.maximum(0, slopes - error),
        variances=spread * (N - 1) / N,
        loss=p @ losses,
        slope=np.maximum(0, _square(overall + pull) - p**2 @ error),
        zeta2=np.maximum(0, zeta2),
        g2=p @ row_squares,
    )


def _square(vector: torch.Tensor) -> float:
    return (vector @ vector).item()
