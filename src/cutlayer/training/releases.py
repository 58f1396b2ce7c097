"""This module declares all that a protected run lets out about a site's rows, and its cover.

An ε against the coordinator is given only if nothing on the list is exposed.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from cutlayer.config import AT_SITES
from cutlayer.training.dp_sgd.calibration import overlaps
from cutlayer.training.trainer import Trainer


class Cover(StrEnum):
    NOISED = "noised"  # it is counted in the ε
    PUBLIC = "public"  # the ε takes it as known
    HELD_OUT = "held out"  # it is about other rows than the training rows
    EXPOSED = "exposed"  # no ε holds against whoever gets it


class Release(NamedTuple):
    what: str
    protection: str
    cover: Cover


def releases_of(trainer: Trainer) -> list[Release]:
    return [*_in_training(trainer), *_beside_training(trainer)]


def _in_training(trainer: Trainer) -> Iterator[Release]:
    job, privacy, link = trainer.job, trainer.experiment.privacy, trainer.experiment.link
    if job.pooled:
        yield Release("the rows themselves", "none: they are pooled in one place", Cover.EXPOSED)
        return
    if job.partition.is_split:
        noisy = "noise on each row, which gives no guarantee" if link.activation_noise else "none"
        yield Release("each row's activations at the cut", noisy, Cover.EXPOSED)
        if job.partition.sends_labels:
            yield Release("each row's label", "none", Cover.EXPOSED)
        else:
            noisy = "noise on each row, which gives no guarantee" if link.gradient_noise else "none"
            yield Release("each row's gradient, which shows its label", noisy, Cover.EXPOSED)
    protections = []
    if privacy.uses_dp_sgd and privacy.noise_multiplier != 0:
        protections.append(f"each {privacy.unit}'s influence is limited and noise is added")
    if link.update_noise:
        protections.append("the site's whole change is limited and noise is added")
    cover = Cover.NOISED if protections else Cover.EXPOSED
    if privacy.secure_aggregation:
        protections.append("only the sum over the sites can be read")
    yield Release("the changes to the model's weights", "; ".join(protections) or "none", cover)


def _beside_training(trainer: Trainer) -> Iterator[Release]:
    experiment, federation = trainer.experiment, trainer.job.federation
    is_secure, at_sites = experiment.privacy.secure_aggregation, experiment.data.source == AT_SITES
    summed = "only the sum over the sites can be read" if is_secure else "none"
    of_labels = "none" if trainer.job.partition.sends_labels else summed
    by_group = experiment.privacy.uses_dp_sgd and experiment.privacy.unit == "group"
    counts = "the clients' counts of rows and groups" if by_group else "the clients' row counts"
    yield Release(counts, "none", Cover.PUBLIC)
    if federation.form:
        yield Release("the names of the columns", "none", Cover.PUBLIC)
    if experiment.privacy.uses_dp_sgd:
        if overlaps(experiment, trainer.job):
            yield Release("which sites share a group", "none", Cover.PUBLIC)
        data = federation.settings
        is_dealt = data.partition not in ("files", "column") and len(federation.clients) > 1
        if (is_dealt or data.imbalance > 1) and not experiment.privacy.secret_noise:
            yield Release("how the simulation shared out the rows", "none", Cover.PUBLIC)
        if federation.preparation_from_rows:
            yield Release("the encoding that was worked out from the rows", "none", Cover.PUBLIC)
        if federation.classes_from_rows:
            what = "each site's list of classes" if at_sites else "the list of classes"
            yield Release(what, "none", Cover.PUBLIC)
    else:
        if federation.encoding and not experiment.data.schema:
            yield Release("each column's summary", summed, Cover.EXPOSED)
            yield Release("the names of its categories", "none", Cover.EXPOSED)
        elif federation.scaling:
            yield Release("each column's mean and spread", summed, Cover.EXPOSED)
        if federation.classes:
            yield Release("the number of rows in each class", of_labels, Cover.EXPOSED)
        if federation.classes_from_rows:
            yield Release("the names of its classes", "none", Cover.EXPOSED)
        if at_sites and not is_secure:
            yield Release("a hash of the rows", "none", Cover.EXPOSED)
        yield Release("the training loss", of_labels, Cover.EXPOSED)
    if any(len(own.holdout) or len(own.validation) for own in federation.clients.values()):
        rows = "held-out and validation" if experiment.data.validation else "held-out"
        yield Release(f"the scores on {rows} rows", summed, Cover.HELD_OUT)
