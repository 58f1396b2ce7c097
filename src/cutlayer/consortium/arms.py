"""The other ways to train on a run's rows, and what their models predict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cutlayer.consortium.measures import Predicted
from cutlayer.data import Rows
from cutlayer.data.targets import probabilities
from cutlayer.draws import Indices
from cutlayer.engines import inference
from cutlayer.models import Weights, first_twin
from cutlayer.training.checkpoint import Progress
from cutlayer.training.evaluation import own_model
from cutlayer.training.loop import first_progress, run_rounds
from cutlayer.training.setup import Setup, setup_for


@dataclass(frozen=True)
class Trained:
    setup: Setup
    progress: Progress

    def on_rows(self, site: str, indices: Indices) -> Predicted:
        """With the site's own model, if it took part in a method that gives it one."""
        federation, weights = self.setup.job.federation, self.progress.output
        if site in federation.clients:
            weights = own_model(self.setup, self.progress, site)
        return self._predict(weights, federation.rows, indices, part=0)

    def on_test_set(self) -> Predicted:
        test = self.setup.job.federation.test
        assert test is not None
        return self._predict(self.progress.output, test, np.arange(len(test)), part=1)

    def _predict(self, weights: Weights, rows: Rows, indices: Indices, part: int) -> Predicted:
        job, model = self.setup.job, first_twin(weights)
        outputs = np.zeros((len(indices), job.federation.outputs))
        for batch, output, y in inference.outputs(job.network, model, rows, indices):
            outputs[batch] = output.reshape(len(y), -1).numpy(force=True)
        truth, encoding = rows.y.numpy(force=True)[indices], job.federation.encoding
        if job.federation.classes:
            return Predicted(truth, probabilities(outputs, job.loss))
        if encoding and encoding.target:  # in the label's own units, which every arm shares
            truth = job.federation.tables[part].y[indices, None].astype(float)
            outputs = outputs * encoding.target.scale + encoding.target.mean
        return Predicted(truth, outputs)


def train_among(
    run: Setup, sites: Sequence[str], pooled: bool, on_round: Callable[[], None]
) -> Trained:
    """From the run's own starting weights and with its settings, on these sites' rows only."""
    experiment, job = run.experiment, run.job
    active = min(len(sites), experiment.train.clients_per_round or len(sites))
    train = experiment.train.model_copy(update={"clients_per_round": active, "eval_every": 0})
    experiment = experiment.model_copy(update={"train": train})
    if len(sites) < len(job.federation.clients):
        job = replace(job, federation=job.federation.among(sites))
    if pooled:
        central = experiment.method.model_copy(update={"name": "central"})
        experiment = experiment.model_copy(update={"method": central})
        job = replace(job, split=None, pooled=True)
    setup = setup_for(experiment, job)
    progress = run_rounds(setup, first_progress(setup), lambda _: on_round(), lambda _: None)
    return Trained(setup, progress)
