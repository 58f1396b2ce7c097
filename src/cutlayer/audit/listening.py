"""Real visits of the plan, made over a link that is listened to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np
from torch import Tensor

from cutlayer.draws import Indices
from cutlayer.engines import Job
from cutlayer.engines.eager import EagerEngine
from cutlayer.engines.link import Kind
from cutlayer.engines.updates import GuardedEngine
from cutlayer.experiment import LinkSettings
from cutlayer.models import Weights
from cutlayer.plan import Plan, Visit
from cutlayer.training.setup import Setup

Transcript = dict[Kind, list[Any]]
"""Each kind of message, in the order in which they arrived."""


@dataclass(frozen=True)
class Victim:
    visit: Visit
    transcript: Transcript  # for the attacker
    rows: Indices  # for the judge


def audited_plan(setup: Setup) -> Plan:
    """The run's own, under the audit's `local_steps` and `batch_size` if it has any."""
    experiment, audit = setup.experiment, setup.experiment.audit
    changes: dict[str, Any] = {"batch_size": audit.batch_size} if audit.batch_size else {}
    if audit.local_steps:
        changes |= {"local_steps": audit.local_steps, "local_epochs": None}
    train = experiment.train.model_copy(update=changes)
    return Plan(experiment.seed, train, setup.context.sizes, setup.job.network.has_batch_norm)


def visits_from(plan: Plan, first_round: int) -> Iterator[Visit]:
    return chain.from_iterable(map(plan.visits, count(first_round)))


def first_step(visit: Visit) -> Visit:
    return replace(visit, batches=visit.batches[:1], rates=visit.rates[:1])


def listen(job: Job, link: LinkSettings, visit: Visit, model: Weights) -> Victim:
    """`model` has its twin axis."""
    transcript: Transcript = defaultdict(list)

    def note(kind: Kind, message: Any) -> None:
        transcript[kind].append(message)

    engine = GuardedEngine(EagerEngine(job, link, note), job.client_part.trainable, link, note)
    list(engine.visit([visit], model))
    return Victim(visit, dict(transcript), job.rows(visit, range(len(visit.batches)), 1)[0])


def true_rows(job: Job, victims: Sequence[Victim]) -> tuple[Tensor, Tensor]:
    """Inputs and targets, as (victim, row, ...)."""
    rows = np.stack([victim.rows for victim in victims])
    x, y = job.federation.rows.take(rows.ravel())
    return x.unflatten(0, rows.shape), y.unflatten(0, rows.shape)
