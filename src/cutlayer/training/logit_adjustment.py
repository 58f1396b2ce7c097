"""Logit adjustment trains for balanced accuracy, by adding the log of each class's prior."""

from dataclasses import replace

from cutlayer.config import Experiment
from cutlayer.engines import Job
from cutlayer.errors import InputError
from cutlayer.tasks.classification import Classification


def with_logit_adjustment(experiment: Experiment, job: Job) -> Job:
    """Give the task the prior of all the training rows, which a "local" client replaces."""
    if not (kind := experiment.train.logit_adjustment):
        return job
    task, labels = job.task, job.federation.labels
    if not isinstance(task, Classification) or task.loss_name != "cross-entropy" or labels is None:
        raise InputError(
            'train.logit_adjustment needs one class for each row, and "cross-entropy".'
        )
    if experiment.privacy.uses_dp_sgd:
        raise InputError(
            "train.logit_adjustment is counted from the rows, so under DP-SGD one row's gradient "
            "would depend on the others. Give public train.class_weights as a list."
        )
    return replace(job, task=task.adjusted_to(labels[job.pool]), adjusts_locally=kind == "local")
