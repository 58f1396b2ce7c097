"""Arithmetic for upper bounds: what a float cannot hold is rounded up, to TINY or to +inf."""

import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
TINY = 1e-300

_P = ParamSpec("_P")
_R = TypeVar("_R")


def quiet(formula: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let NumPy overflow in silence. The formula passes its results through `or_infinity`."""
    return np.errstate(all="ignore")(formula)


def or_infinity(value: Any) -> float:
    """The inputs are finite, so a NaN or a −inf can only come from an overflow."""
    return float(value) if math.isfinite(value) else math.inf


def times(first: Any, second: Any) -> Floats:
    """The product of numbers ≥ 0. It is 0 only where a factor is, even if the other is +inf."""
    return np.where((first == 0) | (second == 0), 0.0, np.maximum(first * second, TINY))


def recurrence(factors: Floats, terms: Floats, start: float) -> Floats:
    """`start`, and then each value of y ← factor·y + term.

    >>> recurrence(np.array([2.0, 3.0]), np.array([1.0, 0.0]), 1.0).tolist()
    [1.0, 3.0, 9.0]
    """
    y = float(start)
    pairs = zip(factors.tolist(), terms.tolist(), strict=True)
    return np.array([y] + [y := factor * y + term for factor, term in pairs])


def influence(growth: Floats, weights: Floats) -> Floats:
    """Λ: how much of a change to state t reaches the output Σ weights[t]·state[t].

    `growth[t]` multiplies a change on its way from state t to state t + 1.
    """
    return recurrence(growth[::-1], weights[-2::-1], weights[-1])[::-1]


def output_weights(output: str, states: int) -> Floats:
    """Never quite 0: an influence that underflowed could not grow back."""
    if output == "averaged":
        return np.full(states, 1 / states)
    return np.append(np.full(states - 1, TINY), 1.0)


def stretch(eta: Floats, kappa: float, beta: float) -> Floats:
    """ρ(η): the Lipschitz constant of a gradient step when the curvature lies in [κ, β]."""
    return np.maximum(np.maximum(np.abs(1 - eta * kappa), np.abs(1 - eta * beta)), TINY)


def stretches(eta: Floats, kappa: float, beta: float) -> tuple[Floats, Floats]:
    """Along the last axis: Φ, the product of every ρ, and for each step that of the later ones."""
    logs = np.log(stretch(eta, kappa, beta))
    onward = np.maximum(np.exp(np.cumsum(logs[..., ::-1], axis=-1)), TINY)[..., ::-1]
    later = np.ones_like(eta)
    later[..., :-1] = onward[..., 1:]
    return onward[..., 0], later
