"""This analysis adds intervals, curves, a threshold and the columns' importance to every run."""

from dataclasses import dataclass
from typing import Any

from cutlayer.config import Experiment
from cutlayer.errors import InputError
from cutlayer.tasks.clinical import has_log_odds
from cutlayer.training import Analysis, Findings, TrainedRun, Trainer
from cutlayer.training.analysis import RunSummary
from cutlayer.training.clinical import clinical_findings, findings_at


class Clinical(Analysis):
    name = "clinical report"

    def check(self, trainer: Trainer) -> int:
        if trainer.experiment.report.sensitivity is None:
            return 0
        if not has_log_odds(task := trainer.job.task):
            raise InputError(
                'report.sensitivity needs two classes and train.loss = "cross-entropy". '
                f"This run has {task} and {task.loss_name!r}."
            )
        if not any(len(own.validation) for own in trainer.job.federation.clients.values()):
            raise InputError(
                "report.sensitivity needs rows on which to choose a threshold. "
                "Raise data.validation."
            )
        return 0

    def is_done(self, experiment: Experiment, summary: RunSummary) -> bool:
        threshold = summary.get("clinical", {}).get("threshold") or {}
        if threshold.get("wanted_sensitivity") != experiment.report.sensitivity:
            return False
        return "analyses" not in summary or self.name in summary["analyses"]

    def analyse(self, run: TrainedRun) -> Findings:
        sensitivity = run.trainer.experiment.report.sensitivity
        return clinical_findings(run.trainer.evaluation(run.progress), sensitivity)


@dataclass(frozen=True)
class ClinicalAtThreshold(Analysis):
    """A real site takes the threshold that the coordinator chose for them all."""

    name = Clinical.name
    threshold: dict[str, Any] | None

    def analyse(self, run: TrainedRun) -> Findings:
        return findings_at(run.trainer.evaluation(run.progress), self.threshold)
