"""The four heart hospitals alone, together and pooled, beside logistic regression, over ten splits.

    python -m benchmarks.heart [KEY=VALUE ...]

It reads examples/tables/heart.toml, which says where the files come from.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import cutlayer
from cutlayer.config import load_grid, parse_assignment
from cutlayer.data import Federation
from cutlayer.training import Inputs
from cutlayer.training.jobs import federation_for

EXAMPLE, SPLITS = Path(__file__).parents[1] / "examples/tables/heart.toml", 10


def linear(federation: Federation) -> dict[str, np.ndarray]:
    """Each site's held-out labels and log odds, from scikit-learn on the same features."""
    x, y, clients = federation.rows.x.numpy(), federation.rows.y.numpy(), federation.clients
    train = np.concatenate([own.train for own in clients.values()])
    odds = LogisticRegression(max_iter=1000).fit(x[train], y[train]).decision_function(x)
    return {name: np.stack([y[own.holdout], odds[own.holdout]]) for name, own in clients.items()}


def split(settings: dict[str, Any]) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        run = cutlayer.run(EXAMPLE, overrides=settings, out=out, report=False, progress=False)
    consortium = run.summary["consortium"]
    rows = {site["name"]: site for site in consortium["sites"]} | {"all": consortium["overall"]}
    found = {
        name: {arm: own[arm]["auc"] for arm in ("alone", "together", "pooled")}
        for name, own in rows.items()
    }
    _, federation = federation_for(load_grid(EXAMPLE, settings).cells[0].experiment, Inputs())
    alone = {name: linear(federation.among([name]))[name] for name in federation.clients}
    for arm, sites in ("linear alone", alone), ("linear pooled", linear(federation)):
        for name, pairs in (sites | {"all": np.hstack(list(sites.values()))}).items():
            found[name][arm] = roc_auc_score(*pairs)
    return found


if __name__ == "__main__":
    given = dict(map(parse_assignment, sys.argv[1:])) | {"data.leave_one_site_out": False}
    splits = [split(given | {"seed": seed, "train.eval_every": 0}) for seed in range(SPLITS)]
    for name, arms in splits[0].items():
        each = {arm: np.array([own[name][arm] for own in splits]) for arm in arms}
        gains = each["together"] - each["alone"]
        # The splits share rows, so Nadeau and Bengio (2003) add the held-out rows over the others.
        margin = stats.t.ppf(0.975, SPLITS - 1) * gains.std(ddof=1) * (1 / SPLITS + 1 / 4) ** 0.5
        means = ", ".join(f"{arm} {values.mean():.3f}" for arm, values in each.items())
        print(f"{name}: {means}; gain {gains.mean():+.3f} ± {margin:.3f}")
