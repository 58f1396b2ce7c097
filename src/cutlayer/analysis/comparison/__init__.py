"""This analysis scores each site when it trains alone, together, pooled and left out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from cutlayer.analysis.comparison.bootstrap import Bootstrapped
from cutlayer.analysis.comparison.measures import MEASURES, Predicted, calibration
from cutlayer.config import DataSettings, Experiment
from cutlayer.data import Federation
from cutlayer.engines import Job
from cutlayer.errors import InputError, RunError
from cutlayer.methods import Method
from cutlayer.methods.registry import method_named
from cutlayer.models import first_twin
from cutlayer.sampling.draws import Indices
from cutlayer.tasks import default_metric
from cutlayer.tasks.classification import Classification
from cutlayer.training import Analysis, Findings, Observer, TrainedRun, Trainer
from cutlayer.training.dp_sgd.calibration import overlaps
from cutlayer.training.dp_sgd.guarantee import composition, guarantee_of
from cutlayer.training.evaluation import Evaluation
from cutlayer.training.fair_setting import Fair, arm_of, trained_fairly

_MOST_SITES_BY_DEFAULT = 20

# Each is `Predicted`, or `Bootstrapped` if the task has no closed form for its interval.
Arms = dict[str, Any]  # by "alone", "together", "pooled" and "left_out"


@dataclass(frozen=True)
class Comparison(Analysis):
    name = "comparison"
    by_default: bool = True  # for tables whose clients are real sites, even if nobody asked

    def check(self, trainer: Trainer) -> int:
        data = trainer.experiment.data
        if data.compare is False and data.leave_one_site_out:
            raise InputError("data.leave_one_site_out needs data.compare, which is false.")
        if _is_asked_for(data) and (obstacle := _obstacle(trainer.job)):
            raise InputError(f"data.compare and data.leave_one_site_out need {obstacle}.")
        return 0

    def is_done(self, experiment: Experiment, summary: dict[str, Any]) -> bool:
        if _is_asked_for(experiment.data):
            return "consortium" in summary
        return not self.by_default or "analyses" not in summary or self.name in summary["analyses"]

    def analyse(self, run: TrainedRun) -> Findings:
        experiment, job = run.trainer.experiment, run.trainer.job
        # Every arm spends privacy, so a private run has none unless it is asked.
        by_default = self.by_default and not experiment.privacy.uses_dp_sgd
        by_default = by_default and _suits_by_default(experiment.data, job)
        if not (_is_asked_for(experiment.data) or by_default):
            return Findings({})
        last_round = run.progress.rounds if run.progress.stopped_short_of else None
        others = _OtherRuns(run.trainer.method, experiment, job, run.observer, last_round)
        sites = dict(others.by_site(run.trainer.evaluation(run.progress)))
        results = _results(job.federation, sites)
        for site in results["sites"]:
            for arm, setting in others.settings[site["name"]].items():
                site[arm]["setting"] = setting
        others.notes += _caveats(experiment)
        if experiment.privacy.uses_dp_sgd:
            runs = [guarantee_of(run.trainer, ()), *others.spent]
            results["privacy"] = composition(runs, "The run and the comparison's arms")
            results["privacy"]["arms"] = [
                {key: arm[key] for key in ("unit", "delta", "clients", "overlaps")}
                for arm in others.spent
            ]
            others.notes.append(results["privacy"]["reason"])
        return Findings({"consortium": results}, others.notes)


def _caveats(experiment: Experiment) -> Iterator[str]:
    if experiment.privacy.uses_dp_sgd or experiment.link.update_noise:
        yield (
            "No arm of the comparison is tuned, since every further training would add to the ε. "
            "So a gain may only show that the run's setting suits a small site badly."
        )
    if experiment.model.start_from:
        yield (
            "Every arm of the comparison begins from the model in model.start_from, so a site "
            "that trains alone still has what that model learnt from the others."
        )


def _is_asked_for(data: DataSettings) -> bool:
    return bool(data.compare or data.leave_one_site_out)


def _suits_by_default(data: DataSettings, job: Job) -> bool:
    real_sites = bool(job.federation.tables) and data.partition in ("files", "column")
    few = len(job.federation.clients) <= _MOST_SITES_BY_DEFAULT
    return data.compare is None and real_sites and few and not _obstacle(job)


def _obstacle(job: Job) -> str | None:
    if len(job.federation.clients) < 2:
        return "at least two clients"
    if job.task.targets == "tokens":
        return "classes or numbers to predict"
    if _basis(job.federation) == "test set" and job.federation.test is None:
        return "rows to score: set data.holdout or data.test"
    return None


def _basis(federation: Federation) -> str:
    clients = federation.clients.values()
    if any(len(client.holdout) for client in clients):
        return "held-out rows"
    return "own test rows" if any(len(client.test) for client in clients) else "test set"


@dataclass
class _OtherRuns:
    """These train from the run's own starting weights, on some sites' rows."""

    method: Method
    experiment: Experiment
    job: Job
    observer: Observer
    last_round: int | None  # if a callback ended the run there
    notes: list[str] = field(default_factory=list)
    spent: list[dict[str, Any]] = field(default_factory=list)  # by each arm, under DP-SGD
    begun: Iterator[int] = field(default_factory=itertools.count)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by site, then by arm

    def by_site(self, together: Evaluation) -> Iterator[tuple[str, Arms]]:
        clients, basis = self.job.federation.clients, _basis(self.job.federation)
        pooled = self._train("on the pooled rows", list(clients), "central")
        for name, client in clients.items():
            alone = self._train(f"at {name!r} alone", [name], "central")
            trained = {"alone": alone, "pooled": pooled}
            runs = {"alone": alone and alone.evaluation, "together": together}
            runs["pooled"] = pooled and pooled.evaluation
            rows = {"held-out rows": client.holdout, "own test rows": client.test}.get(basis)
            in_test = basis != "held-out rows"
            arms = {arm: _predicted(run, name, rows, in_test) for arm, run in runs.items() if run}
            if self.experiment.data.leave_one_site_out:
                others = [other for other in clients if other != name]
                if run := self._train(f"without {name!r}", others, self.experiment.method.name):
                    # An exact score of training rows would be outside the ε.
                    own = [] if self.experiment.privacy.uses_dp_sgd else [client.train]
                    every_row = np.concatenate([*own, client.validation, client.holdout])
                    arms["left_out"] = _predicted(run.evaluation, name, every_row, False)
                    trained["left_out"] = run
            self.settings[name] = {arm: fair.setting for arm, fair in trained.items() if fair}
            yield name, arms

    def _train(self, what: str, sites: Sequence[str], method: str) -> Fair | None:
        """Train one arm. One that fails leaves a gap, and does not cost the user the run."""
        experiment, job, count = self.experiment, self.job, len(self.job.federation.clients)
        runs = 1 + count * (2 if experiment.data.leave_one_site_out else 1)
        self.observer.counted("comparing sites", next(self.begun), runs)
        try:
            if len(sites) < count:
                job = replace(job, federation=job.federation.among(sites))
            own = self.method if method == experiment.method.name else method_named(method)
            trainer = arm_of(own, experiment.changed({"method.name": method}), job)
            if experiment.privacy.uses_dp_sgd:
                self._spend(guarantee_of(trainer, ()), is_alone=len(sites) == 1)
            return trained_fairly(trainer, self.last_round)
        except (InputError, RunError) as error:
            self.notes.append(f"There is no score for training {what}. {error}")
            return None

    def _spend(self, privacy: dict[str, Any], is_alone: bool) -> None:
        """Note an arm's steps. A unit at one site is in only one of the arms that train alone."""
        earlier = next((own for own in self.spent if own.get("alone")), None)
        if is_alone and earlier and not overlaps(self.experiment, self.job):
            earlier["clients"] += privacy["clients"]
        else:
            self.spent.append(privacy | {"alone": is_alone})


def _predicted(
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


def _results(federation: Federation, sites: dict[str, Arms]) -> dict[str, Any]:
    first, basis = next(iter(sites.values())), _basis(federation)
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
