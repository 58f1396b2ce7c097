"""This module scores the arms of a comparison on each site's rows, and puts them side by side."""

from typing import Any

import numpy as np
import torch

from cutlayer.analysis.comparison.bootstrap import Bootstrapped
from cutlayer.analysis.comparison.measures import MEASURES, Predicted, calibration
from cutlayer.data import Federation
from cutlayer.models import first_twin
from cutlayer.sampling.draws import Indices
from cutlayer.tasks import default_metric
from cutlayer.tasks.classification import Classification
from cutlayer.training.evaluation import Evaluation

MOST_SITES_BY_DEFAULT = 20
# Each is `Predicted`, or `Bootstrapped` if the task has no closed form for its interval.
Arms = dict[str, Any]  # by "alone", "together", "pooled" and "left_out"


def basis_of(federation: Federation) -> str:
    clients = federation.clients.values()
    if any(len(client.holdout) for client in clients):
        return "held-out rows"
    return "own test rows" if any(len(client.test) for client in clients) else "test set"


def predicted_by(
    run: Evaluation, site: str, indices: Indices | None, in_test: bool
) -> Predicted | Bootstrapped:
    """Predict a site's rows with its own model, or else the whole test set with the global one."""
    job, federation, weights = run.job, run.job.federation, run.model_of(site)
    rows = federation.test if in_test else federation.rows
    assert rows is not None
    if indices is None:
        weights, indices = run.progress.output, np.arange(len(rows))
    if not (measure := default_metric([job.task], True, MEASURES)):
        return Bootstrapped(job.task, [job.score(weights, rows, indices)])
    if not len(indices):
        return Predicted(measure, np.zeros(0), np.zeros(0))
    batches = list(job.outputs(first_twin(weights), rows, indices))
    outputs = (
        torch.cat([out.reshape(count, -1) for out, _, count in batches]).double().cpu().numpy()
    )
    truth = torch.cat([batch.targets for batch in batches]).numpy(force=True)
    if isinstance(job.task, Classification):
        labels = truth.argmax(axis=1) if truth.ndim > 1 else truth
        return Predicted(measure, labels, job.task.predict(outputs)[1])
    if federation.encoding and (target := federation.encoding.target):  # in the label's own units
        truth = federation.tables[in_test].y[indices, None].astype(float)
        outputs = outputs * target.scale + target.mean
    return Predicted(measure, truth, outputs)


def results_of(federation: Federation, sites: dict[str, Arms]) -> dict[str, Any]:
    first, basis = next(iter(sites.values())), basis_of(federation)
    by_site = basis != "test set"
    overall = {
        arm: first[arm].joined([own[arm] for own in sites.values()])
        if by_site or arm == "left_out"
        else first[arm]
        for arm in first
        if all(arm in own for own in sites.values()) and (by_site or arm != "alone")
    }
    sizes = federation.sizes
    return {
        "measure": first["together"].measure,
        "basis": basis,
        "sites": [
            {"name": name, "train_rows": sizes[name]} | _scored(arms)
            for name, arms in sites.items()
        ],
        "overall": {"train_rows": sum(sizes.values())} | _scored(overall),
        "calibration": {
            arm: calibration(predicted)
            for arm, predicted in overall.items()
            if isinstance(predicted, Predicted)
        },
    }


def _scored(arms: Arms) -> dict[str, Any]:
    scored = {arm: predicted.scores() for arm, predicted in arms.items()}
    return scored | ({"gain": arms["together"].gain_over(arms["alone"])} if "alone" in arms else {})
