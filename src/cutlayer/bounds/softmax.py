"""The smoothness of softmax regression."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cutlayer.bounds.arithmetic import or_infinity, quiet
from cutlayer.bounds.checks import Checks


@dataclass(frozen=True)
class Smoothness:
    beta: float
    beta0: float  # without the weight decay


@quiet
def softmax_beta(*, X: ArrayLike, bias: bool = True, weight_decay: float = 0.0) -> Smoothness:
    """β = max ‖x̃‖²/2 + λ, over the rows x of X. With a bias, x̃ = (x, 1).

    A row's Hessian is (diag p − ppᵀ) ⊗ x̃x̃ᵀ, and the first factor's norm is at most ½.
    The value holds for every input that is no longer than the longest row.

    >>> softmax_beta(X=[[3.0, 4.0], [1.0, 0.0]], weight_decay=0.5)
    Smoothness(beta=13.5, beta0=13.0)
    """
    with Checks() as check:
        rows = check.numeric("X", X)
        check.require(rows.ndim >= 2, "X", "must have one row for each sample.")
        check.require(np.isfinite(rows).all(), "X", "must hold finite numbers.")
        bias, decay = check.flag("bias", bias), check.number("weight_decay", weight_decay)
    rows = rows.reshape(len(rows), -1)
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64, casting="same_kind")
    beta0 = (squares.max() + bias) / 2
    return Smoothness(or_infinity(beta0 + decay), or_infinity(beta0))
