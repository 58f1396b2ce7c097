"""This module describes a site's own rows, and reads them under the agreed terms."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlayer.config import Experiment
from cutlayer.data import Federation, federate
from cutlayer.data.tables.encoding import Summary, kind_of
from cutlayer.engines import Job
from cutlayer.errors import InputError
from cutlayer.sites import texts
from cutlayer.sites.disclosure import disclosure_of, require_encodable
from cutlayer.sites.policy import Policy
from cutlayer.sites.secure.summaries import outline_of
from cutlayer.sites.transport.messages import MOST_ROWS, Offer, Targets, Terms
from cutlayer.sites.transport.wire import RefusalError
from cutlayer.tasks.classification import Classification
from cutlayer.training import Inputs
from cutlayer.training.checkpoint import digest_of


def own_rows(name: str, experiment: Experiment, inputs: Inputs) -> tuple[Experiment, Federation]:
    """Return a federation of one, with rows set aside as for a simulated client of that name."""
    source = inputs.source(experiment.data)
    require_encodable(experiment, source.train.table is not None)
    experiment, source = texts.as_tokens(experiment, source)
    if (rows := len(source.train.y)) > MOST_ROWS:
        raise InputError(f"{source.train.origin} has over {MOST_ROWS:,} rows, a site's limit.")
    federation = federate(replace(source, files={name: rows}, is_one_sites=True), experiment)
    federation = texts.in_batches(experiment, federation)
    if (
        federation.rows.is_tree
        or federation.rows.ragged
        or not isinstance(federation.rows.take(np.zeros(1, np.int64))[1], Tensor)
    ):
        raise InputError(
            f"{source.train.origin}: at real sites, a row's inputs and target are each one "
            "tensor of a fixed shape, so that every message can be checked. Join or pad them."
        )
    return experiment, federation


def class_counts(federation: Federation) -> list[int] | None:
    if (labels := federation.labels) is None:
        return None
    (client,) = federation.clients.values()
    return list(np.bincount(labels[client.train], minlength=len(federation.classes)).tolist())


def shared_summary(federation: Federation) -> Summary | None:
    """Summarise a table, unless a schema gives its encoding."""
    (name,) = federation.clients
    return (
        federation.summary(name) if federation.tables and not federation.settings.schema else None
    )


def rows_digest(federation: Federation) -> str:
    """Hash the rows for the site's own use. A table's features alone would hide a new scale."""
    (name,) = federation.clients
    summary = federation.summary(name).model_dump() if federation.tables else None
    return digest_of(summary, federation.rows.fingerprint())


def offer_of(federation: Federation, experiment: Experiment, policy: Policy) -> Offer:
    ((name, client),), rows = federation.clients.items(), federation.rows
    disclosure, privacy, groups = disclosure_of(experiment), experiment.privacy, federation.groups
    groups = groups if privacy.uses_dp_sgd and privacy.unit == "group" else None
    stored, is_open = str(rows.x.dtype).removeprefix("torch."), disclosure == "own"
    summary = shared_summary(federation)
    return Offer(
        shape=list(rows.shape),
        stored_as="uint8" if stored == "uint8" else "int64" if stored == "int64" else "float",
        classes=federation.classes,
        outputs=federation.outputs,
        train=(class_counts(federation) if is_open else None) or [len(client.train)],
        validation=policy.scored(len(client.validation)),
        holdout=policy.scored(len(client.holdout if federation.test is None else federation.test)),
        form=federation.form,
        summary=summary if is_open else None,
        outline=outline_of(summary) if summary and disclosure == "summed" else None,
        digest=digest_of(name, rows.fingerprint()) if is_open else None,
        targets=_targets_of(federation),
        from_schema=True if experiment.data.schema else None,
        groups=None if groups is None else len(np.unique(groups[client.train])),
        own_scores=True if policy.own_scores and privacy.secure_aggregation else None,
    )


def _targets_of(federation: Federation) -> Targets | None:
    if federation.target_kind in ("classes", "numbers"):
        return None
    y = federation.rows.take(np.zeros(1, np.int64))[1]
    y = federation.rows.y if federation.target_kind == "tokens" else y  # a batch may be trimmed
    if not (y.is_floating_point() or y.dtype in (torch.int64, torch.bool)):
        raise InputError(
            f"At real sites, targets are floats, int64 or bool, and these are {y.dtype}."
        )
    stored: Any = "float" if y.is_floating_point() else str(y.dtype).removeprefix("torch.")
    return Targets(kind=federation.target_kind, shape=list(y.shape[1:]), stored_as=stored)


def with_terms(terms: Terms, federation: Federation) -> Federation:
    places, encoding = terms.places, terms.encoding
    if len(places) != len(federation.classes) or any(p >= len(terms.classes) for p in places):
        raise RefusalError("sent classes that do not cover this site's")
    if bool(encoding) != bool(federation.tables):
        raise RefusalError("sent an encoding that does not fit this site's rows")
    if federation.settings.schema:
        if (terms.classes, encoding) != (federation.classes, federation.encoding):
            raise RefusalError("sent other classes or another encoding than its schema gives")
        return replace(federation, form=terms.form)
    if encoding and federation.encoding:
        own = federation.tables[0].table
        assert own is not None
        for name, column in encoding.columns.items():
            if name in own and own[name].count() and kind_of(own[name]) != column.kind:
                raise RefusalError(f"takes the column {name!r:.80} for a {column.kind}")
        federation = replace(federation.with_encoding(encoding), form=terms.form)
    if not places or (terms.classes, places) == (federation.classes, sorted(places)):
        return federation
    return federation.with_classes(list(terms.classes), places)


def with_class_weights(terms: Terms, job: Job) -> Job:
    """Take the weights and the prior of all the sites' rows, in place of this site's own."""
    if terms.log_prior and isinstance(job.task, Classification) and job.task.log_prior:
        if len(terms.log_prior) != len(job.task.log_prior):
            raise RefusalError("sent a prior that does not fit the classes")
        job = replace(job, task=replace(job.task, log_prior=terms.log_prior))
    if terms.class_weights is None:
        return job
    if len(terms.class_weights) != len(job.task.class_weights or ()):
        raise RefusalError("sent class weights that do not fit the classes")
    return replace(job, task=replace(job.task, class_weights=terms.class_weights))
