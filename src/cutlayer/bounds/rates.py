"""The rates that [SL] states or quotes. They show shapes, and none is a guarantee."""

from dataclasses import dataclass

import numpy as np

from cutlayer.bounds.arithmetic import or_infinity, quiet
from cutlayer.bounds.checks import Checks


@dataclass(frozen=True)
class Rates:
    """Excess risk for SSL and SFL; generalisation for FedAvg and D-SGD."""

    ssl_convex: float
    ssl_nonconvex: float
    sfl_convex: float | None  # None at q = 1, where it has a pole
    sfl_nonconvex: float
    fedavg_convex: float
    fedavg_nonconvex: float
    dsgd_convex: float
    dsgd_strongly_convex: float


@quiet
def published_rates(
    *,
    M: int,
    M_active: int,
    N: int,
    T: int,
    K: int,
    beta: float,
    sigma: float,
    zeta: float,
    gap0: float,
    mu: float,
) -> Rates:
    """[SL]'s corollaries and its Tables 5–6, with every hidden constant set to 1.

    Not guarantees: the SSL and SFL rates rest on refuted theorems, and the rest are unchecked.
    `sigma` and `zeta` are σ and ζ, not their squares.

    >>> published_rates(M=4, M_active=1, N=4, T=4, K=1, beta=1.0, sigma=1.0, zeta=1.0,
    ...                 gap0=1.0, mu=0.5).ssl_convex
    0.625
    """
    with Checks() as check:
        M, M_active = check.clients(M, M_active)
        N, T, K = check.equal_size(N, M), check.count("T", T), check.count("K", K)
        beta, mu = check.number("beta", beta, "> 0"), check.number("mu", mu, "> 0")
        sigma, zeta = check.number("sigma", sigma), check.number("zeta", zeta)
        gap0 = check.number("gap0", gap0)
    n, rows, q = np.float64(T * K), np.float64(M * N), M_active / M
    early = n ** (beta / (0.5 + beta)) / rows
    ssl_optimisation = 1 / np.sqrt(M_active * n)
    per_step = (gap0 / (K * M)) ** (1 / 4)
    mixed = gap0 ** (1 / 3) * zeta ** (1 / 6)
    convex = T * (zeta + sigma) + per_step * T ** (3 / 4) + mixed * T ** (2 / 3) + np.sqrt(gap0 * T)
    nonconvex = (
        T ** (1 / 24) * np.log(T) * (zeta + sigma)
        + per_step * T ** (5 / 6)
        + mixed * T ** (3 / 4)
        + np.sqrt(gap0) * T ** (7 / 12)
    )
    return Rates(
        ssl_convex=float(np.sqrt(M_active / (rows * T)) + ssl_optimisation),
        ssl_nonconvex=float(early + ssl_optimisation),
        sfl_convex=float(q * np.log(n) / ((1 - q) * rows) + M / np.sqrt(T)) if q < 1 else None,
        sfl_nonconvex=float(early + T ** (-1 / 3)),
        fedavg_convex=or_infinity(convex / N),
        fedavg_nonconvex=or_infinity(nonconvex / N),
        dsgd_convex=float(T / rows),
        dsgd_strongly_convex=or_infinity((gap0**2 + sigma**2 + zeta**2) / (mu * rows)),
    )
