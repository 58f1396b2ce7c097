"""All that happens before the first round. Bad input is refused here."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from cutlayer.data import Federation, federate
from cutlayer.engines import Choice, Job, Optimizer, choose_engine
from cutlayer.errors import InputError
from cutlayer.experiment import Experiment, TrainSettings
from cutlayer.methods import METHODS, Context, Method, Placement
from cutlayer.models import split
from cutlayer.plan import Plan, Visit
from cutlayer.training.fitting import fit
from cutlayer.training.footprint import require_room
from cutlayer.training.inputs import Inputs
from cutlayer.training.machine import pick_device


@dataclass(frozen=True)
class Setup:
    experiment: Experiment  # defaults filled in
    method: Method
    job: Job
    choice: Choice
    plan: Plan
    context: Context
    notes: tuple[str, ...]

    def visits(self, round_index: int) -> list[Visit]:
        return (self.plan.pooled_visits if self.job.pooled else self.plan.visits)(round_index)


def set_up(experiment: Experiment, inputs: Inputs) -> Setup:
    """Call inside `machine.repeatable`."""
    source = inputs.source(experiment.data.source, experiment.data.test)
    federation = federate(source, experiment).to(pick_device(experiment.train.device))
    train = _with_defaults(experiment.train, federation)
    model, network, federation = fit(experiment, federation, inputs)
    method = METHODS[experiment.method.name]
    halves = split(network, model.cut) if method.placement is Placement.SPLIT else None
    if halves:
        model = model.with_defaults(cut=halves.cut)
    resolved = {"data": federation.settings, "model": model, "train": train}
    experiment = experiment.model_copy(update=resolved)

    optimizer = Optimizer.of(train)
    pooled = method.placement is Placement.POOLED
    job = Job(network, halves, federation, optimizer, train.loss, pooled)
    require_room(experiment, method, job)
    choice = choose_engine(train.engine, job)
    sizes, buffers = federation.sizes, frozenset(network.inventory.buffers)
    return Setup(
        experiment=experiment,
        method=method,
        job=job,
        choice=choice,
        plan=Plan(experiment.seed, train, sizes, pair_rows=network.has_batch_norm),
        context=Context(experiment, choice.engine, optimizer, halves, sizes, buffers),
        notes=(*federation.notes, *_notes(job, choice)),
    )


def _with_defaults(train: TrainSettings, federation: Federation) -> TrainSettings:
    clients = len(federation.clients)
    if (train.clients_per_round or 0) > clients:
        raise InputError(
            f"train.clients_per_round is {train.clients_per_round}, "
            f"but there are only {clients} clients."
        )
    return train.with_defaults(
        clients_per_round=clients,
        local_steps=None if train.local_epochs else train.local_work,
        lr=train.first_lr,
        threads=torch.get_num_threads(),
    )


def _notes(job: Job, choice: Choice) -> Iterator[str]:
    classes = job.federation.classes
    if classes != list(range(len(classes))):
        labels = ", ".join(map(repr, classes[:12])) + ", ..." * (len(classes) > 12)
        yield f"The model's outputs stand for these labels, in order: {labels}."
    if job.split and job.split.sends_input:
        yield (
            f"With the cut after {job.split.cut!r}, rows reach the server without passing through "
            "any layer. Cut later if it must not see them."
        )
    if choice.fallback:
        yield f"The eager engine runs this model, as {choice.fallback}."
