"""CReFF (Shang et al. 2022) is FedAvg with a last layer that the server trains anew each round.

The server shapes synthetic features, equally many for each class, by descending Σ(1 − cos(g, ĝ)),
where g is the head's gradient from a class's real features and ĝ is that from the synthetic ones.
It trains the head on those. The state's model has that head, and `State.server` has FedAvg's own.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cutlayer.config import Experiment, MethodSettings
from cutlayer.engines import Job
from cutlayer.errors import InputError
from cutlayer.methods import fedavg
from cutlayer.methods.creff.class_gradients import ClassGradients
from cutlayer.methods.method import Context, Method, Placement, State
from cutlayer.models import Weights
from cutlayer.models.network import find_head
from cutlayer.sampling import Visit, draws
from cutlayer.tasks.classification import CROSS_ENTROPY

_EPSILON = 1e-6  # under each cosine, as in the authors' code: a sure head has almost no gradient
_FEATURES = "creff:features"  # (twin, class, feature, width)


def _query(experiment: Experiment, job: Job) -> ClassGradients:
    if job.task.loss is not CROSS_ENTROPY:
        raise InputError(
            'method.name: creff needs classes, and train.loss = "cross-entropy". It takes one '
            "class for each row and a logit for each class, with no change to that loss."
        )
    return ClassGradients.of(experiment, job.network)


def _memory(experiment: Experiment, job: Job) -> dict[str, int]:
    """Count a few copies of the features, of their outputs and of a gradient for each class."""
    weight = job.network.module.get_parameter(find_head(job.network).weight)
    (classes, width), options = weight.shape, experiment.method
    rows = classes * options.features_per_class
    numbers = rows * (width + classes) + 2 * classes * weight.numel()
    needed = 4 * numbers * weight.itemsize + 16 * rows * options.head_epochs
    return {"Lower method.features_per_class or method.head_epochs.": needed}


def _start(model: Weights, context: Context) -> State:
    head = find_head(context.network)
    twins, classes, width = model[head.weight].shape
    shape = (classes, context.experiment.method.features_per_class, width)
    normal = draws.generator((context.experiment.seed, "features")).standard_normal(shape)
    features = torch.from_numpy(normal).to(model[head.weight]).repeat(twins, 1, 1, 1)
    return State(model, {name: model[name] for name in head.names} | {_FEATURES: features})


def _train_round(state: State, visits: Sequence[Visit], context: Context) -> State:
    from cutlayer.methods.creff.retraining import retrained  # Numba is slow to import

    query, options = (
        ClassGradients.of(context.experiment, context.network),
        context.experiment.method,
    )
    head, (gradients, present) = query.head, _mean_gradients(state.model, query, visits, context)
    features = _matched(
        state.server[_FEATURES], head.matrix(state.model), gradients, present, options
    )
    # The first client's key stands for the round's.
    new_head = retrained(features, len(head.names) > 1, (*visits[0].key, "head"), options)

    averaged = state.model | {name: state.server[name] for name in head.names}
    after = fedavg.train_round(replace(state, model=averaged), visits, context)
    server = {name: after.model[name] for name in head.names} | {_FEATURES: features}
    return State(after.model | head.tensors(new_head), after.server | server, after.clients)


def _mean_gradients(
    model: Weights, query: ClassGradients, visits: Sequence[Visit], context: Context
) -> tuple[Tensor, Tensor]:
    """Return each class's plain mean over the clients that hold it, and whether any does."""
    matrix = query.head.matrix(model)
    totals = matrix.new_zeros(len(matrix), matrix.shape[1], *matrix.shape[1:])
    holders = matrix.new_zeros(totals.shape[:2])
    for visit in visits:
        for twin, (classes, gradients) in enumerate(context.engine.query(query, visit, model)):
            totals[twin, classes] += gradients
            holders[twin, classes] += 1
    return totals / holders.clamp(min=1)[..., None, None], holders > 0


def _matched(
    features: Tensor, head: Tensor, targets: Tensor, present: Tensor, options: MethodSettings
) -> Tensor:
    """Descend Σ(1 − cosine) for all twins and classes at once, with its gradient written out.

    The axes are (twin, class, feature, width) for `features`, (twin, output, width) for `head`,
    (twin, class, output, width) for `targets` and (twin, class) for `present`. A bias makes `head`
    and `targets` one column wider.
    """
    twins, labels = present.nonzero(as_tuple=True)
    own, head, targets = features[twins, labels], head[twins], targets[twins, labels]
    _, count, width = own.shape
    weight, has_bias = head[..., :width].contiguous(), head.shape[-1] > width
    bias = head[..., width:].sum(dim=2, keepdim=True)  # zeros if there is none
    truth = torch.nn.functional.one_hot(labels, head.shape[1]).to(own)[..., None]
    rows, column = _Target(targets[..., :width]), _Target(targets[..., width:].mT)

    for _ in range(options.match_steps):
        chances = torch.baddbmm(bias, weight, own.mT).softmax(dim=1)  # (class, output, feature)
        errors = (chances - truth).div_(count)
        pull = rows.gradient(errors @ own)
        by_error = pull @ own.mT
        if has_bias:
            by_error += column.gradient(errors.sum(dim=2)[:, None]).mT
        by_error *= chances
        by_logit = by_error.addcmul_(chances, by_error.sum(dim=1, keepdim=True), value=-1)
        own.baddbmm_(errors.mT, pull, alpha=options.match_lr)
        own.baddbmm_(by_logit.mT, weight, alpha=options.match_lr / count)
    return features.index_put((twins, labels), own)


class _Target:
    def __init__(self, lines: Tensor) -> None:
        self._lines, self._lengths = lines.contiguous(), lines.norm(dim=-1, keepdim=True)

    def gradient(self, found: Tensor) -> Tensor:
        """Return the gradient of each line's cosine with its target."""
        lengths = torch.linalg.vector_norm(found, dim=-1, keepdim=True)
        below = (lengths * self._lengths).add_(_EPSILON)
        along = (found * self._lines).sum(dim=-1, keepdim=True).mul_(self._lengths).div_(below)
        along /= lengths.clamp_(min=torch.finfo(found.dtype).tiny)
        return torch.addcmul(self._lines, found, along, value=-1).div_(below)


CREFF = Method(_train_round, Placement.WHOLE, _start, query=_query, memory=_memory)
