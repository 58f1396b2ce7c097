"""What one client did in one round, and the mark that it leaves on the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cutlayer.bounds.arithmetic import Floats, stretches, times
from cutlayer.bounds.checks import Checks


@dataclass(frozen=True)
class ClientWork:
    """The local steps of one client. Batches may differ in size, and may repeat a row."""

    client: int | str
    eta: ArrayLike  # one step size for each step, or one for all
    batches: Sequence[ArrayLike]  # for each step, positions among the client's own rows
    grad_norms: Sequence[ArrayLike]  # for each slot of each batch, ‖∇f₀‖ before the step
    share: float | None = None  # a_m, where the server does not weight by size


@dataclass(frozen=True)
class Mark:
    """The map U ← growth·U, followed by U[rows] += amounts."""

    growth: float
    rows: NDArray[np.int64]
    amounts: Floats


def mark_of(work: ClientWork, rows: range, kappa: float, beta: float) -> Mark:
    """`rows` is the client's part of the ledger."""
    where = f" of client {work.client!r}"
    with Checks() as check:
        lengths, slots = _joined(check, "batches" + where, work.batches)
        inside = slots.dtype.kind in "iu" and slots.min() >= 0 and slots.max() < len(rows)
        check.require(
            inside, "batches" + where, f"must be whole numbers from 0 to {len(rows) - 1}."
        )
        norm_lengths, norms = _joined(check, "grad_norms" + where, work.grad_norms)
        reason = "must have one norm for each slot of each batch."
        check.require(norm_lengths == lengths, "grad_norms" + where, reason, "batches" + where)
        norms = check.array("grad_norms" + where, norms, norms.shape)
        if check.passed("batches" + where):
            eta = check.array("eta" + where, work.eta, (len(lengths),), "> 0")
    growth, later = stretches(eta, kappa, beta)
    per_slot = np.repeat(times(later, eta / lengths), lengths)
    return Mark(float(growth), slots.astype(np.int64) + rows.start, times(per_slot, norms))


def _joined(check: Checks, name: str, steps: Any) -> tuple[list[int], NDArray[Any]]:
    """The length of each step's list, and the lists end to end."""
    try:
        lengths, joined = [len(step) for step in steps], np.concatenate(list(steps))
    except (TypeError, ValueError, RuntimeError):
        lengths, joined = [], np.ones(1)
    usable = lengths and all(lengths) and joined.ndim == 1
    check.require(usable, name, "must hold, for each step, a list that is not empty.")
    return lengths, check.numeric(name, joined)
