"""The generalisation gap, from each client's held-out rows."""

import numpy as np

from cutlayer.training.checkpoint import Progress
from cutlayer.training.evaluation import ask_clients
from cutlayer.training.setup import Setup


def held_out_gap(setup: Setup, progress: Progress) -> dict[str, float]:
    """Σ c (held-out loss − training loss) over the clients that hold rows out, and its error."""
    held_out, trained = (ask_clients(setup, role, progress) for role in ("holdout", "train"))
    names = [name for name, scores in held_out.items() if len(scores)]
    shares = np.array([len(trained[name]) for name in names], float)
    shares /= shares.sum()
    gap = variance = 0.0
    for sign, scores in (1, held_out), (-1, trained):
        losses = [scores[name].losses for name in names]
        overall = np.concatenate(losses).var()  # for a client whose one row has no spread to show
        spreads = [own.var(ddof=1) / len(own) if len(own) > 1 else overall for own in losses]
        gap += sign * float(shares @ [own.mean() for own in losses])
        variance += float(shares**2 @ spreads)
    return {"gap": gap, "gap_error": variance**0.5}
