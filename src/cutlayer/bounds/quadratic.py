"""A problem whose stability is known exactly, to hold the bounds against."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cutlayer.bounds.arithmetic import influence, or_infinity, output_weights, quiet
from cutlayer.bounds.checks import Checks
from cutlayer.bounds.conversions import Risk
from cutlayer.bounds.steps import checked_steps


@quiet
def exact_quadratic(
    *,
    h: float,
    a: float,
    n: int,
    T: int,
    schedule: Literal["constant", "sqrt", "harmonic"] = "constant",
    eta: ArrayLike | None = None,
    k0: float | None = None,
    output: Literal["last", "averaged"] = "last",
) -> Risk:
    """The true ε² and ε_gen of w ← w − aη(hw − z), with z drawn from n rows that are each ±1.

    This is SGD on f = (hw − z)²/(2h) with B = K = 1, where the server keeps a share `a` of each
    step. If b_t is the coefficient of step t's z in the output, then
    ε² = 2[(n − 1)Σb² + (Σb)²]/n² and ε_gen = Σb/n.

    >>> exact_quadratic(h=1.0, a=1.0, n=2, T=1, eta=0.5)
    Risk(stability=0.25, gen=0.25)
    """
    with Checks() as check:
        h, a, n = check.number("h", h, "> 0"), check.number("a", a, "> 0"), check.count("n", n)
        steps = a * checked_steps(check, T, 1, schedule, eta=eta, k0=k0)[:, 0]
        check.choice("output", output, ("last", "averaged"))
    b = steps * influence(1 - h * steps[1:], output_weights(output, len(steps)))
    stability = 2 * ((n - 1) * np.sum(b**2) + b.sum() ** 2) / n**2
    return Risk(or_infinity(stability), or_infinity(b.sum() / n))
