"""Scores of a model, overall, by class and by client."""

from typing import Any

import numpy as np

from cutlayer.engines import Scores, score
from cutlayer.training.checkpoint import Progress
from cutlayer.training.setup import Setup


def ask_clients(setup: Setup, role: str, progress: Progress) -> dict[str, Scores]:
    clients = list(setup.job.federation.clients)
    return setup.context.engine.query(f"{role} scores", clients, progress.output)


def score_test_rows(setup: Setup, progress: Progress) -> Scores:
    """On the test set, or else on every client's held-out rows."""
    test = setup.job.federation.test
    if test is None:
        return Scores.joined(list(ask_clients(setup, "holdout", progress).values()))
    return score(setup.job, progress.output, test, np.arange(len(test)))


def loss_and_accuracy(scores: Scores, classes: int, prefix: str = "") -> dict[str, float | None]:
    hits = scores.labels == scores.predicted
    return {
        f"{prefix}loss": _mean(scores.losses),
        f"{prefix}accuracy": _mean(hits) if classes else None,
    }


def final_scores(setup: Setup, progress: Progress) -> dict[str, Any]:
    federation = setup.job.federation
    classes, test = len(federation.classes), score_test_rows(setup, progress)
    validation = Scores.joined(list(ask_clients(setup, "validation", progress).values()))
    labels = federation.rows.y.numpy(force=True)
    mixes = {
        name: np.bincount(labels[client.train] if classes else [], minlength=classes)
        for name, client in federation.clients.items()
    }
    tested = np.bincount(test.labels, minlength=classes)[:classes]
    hits = np.bincount(test.labels[test.labels == test.predicted], minlength=classes)[:classes]
    recalls = hits / np.maximum(tested, 1)
    trained = np.sum(list(mixes.values()), axis=0)

    held_out = ask_clients(setup, "holdout", progress)
    measured = any(map(len, held_out.values()))
    per_client = []
    for name, own in held_out.items():
        entry = {"name": name, "train_rows": len(federation.clients[name].train)}
        entry |= {"holdout_rows": len(own), "class_counts": mixes[name].tolist()}
        entry |= loss_and_accuracy(own, classes) | {"auc": _auc(own, classes)}
        if not measured and (known := mixes[name] * (tested > 0)).any():
            entry["accuracy"] = float(np.average(recalls, weights=known))
        per_client.append(entry)
    return {
        "test_rows": len(test),
        "test_basis": "held-out rows" if federation.test is None else "test set",
        **loss_and_accuracy(test, classes, "test_"),
        "balanced_accuracy": _mean(recalls[tested > 0]),
        "auc": _auc(test, classes),
        "validation_rows": len(validation),
        **loss_and_accuracy(validation, classes, "validation_"),
        "per_class": [
            {
                "class": label,
                "train_rows": int(trained[index]),
                "test_rows": int(tested[index]),
                "accuracy": float(recalls[index]) if tested[index] else None,
            }
            for index, label in enumerate(federation.classes)
        ],
        "per_client_basis": "held-out rows" if measured else "test set, in its class mix",
        "per_client": per_client,
    }


def _mean(values: np.ndarray[Any, Any]) -> float | None:
    return float(values.mean()) if len(values) else None


def _auc(scores: Scores, classes: int) -> float | None:
    if classes != 2 or len(np.unique(scores.labels)) < 2:
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and most runs do without it

    return float(roc_auc_score(scores.labels, scores.margins))
