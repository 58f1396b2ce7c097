"""A source shared out among clients, as the settings ask."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from cutlayer import draws
from cutlayer.data import partition
from cutlayer.data.rows import Rows
from cutlayer.data.source import Array, Examples, Source, require_alike
from cutlayer.data.targets import encode_targets
from cutlayer.draws import Indices
from cutlayer.errors import InputError
from cutlayer.experiment import DataSettings, Experiment


@dataclass(frozen=True)
class Client:
    """Its rows, as indices into `Federation.rows`."""

    train: Indices
    validation: Indices
    holdout: Indices
    first_row: int = 0  # where its own file begins


@dataclass(frozen=True)
class Federation:
    settings: DataSettings  # defaults filled in
    rows: Rows
    test: Rows | None
    clients: dict[str, Client]
    classes: list[Any]  # the label of each output; empty in a regression
    scaling: dict[str, list[float]] | None  # the mean and scale that standardised the inputs
    notes: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(client.train) for name, client in self.clients.items()}

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.rows.y.shape[1]

    def to(self, device: torch.device) -> Self:
        test = None if self.test is None else self.test.to(device)
        return replace(self, rows=self.rows.to(device), test=test)

    def readings(self) -> list[Self]:
        """See `Rows.readings`."""
        if self.test is None:
            return [replace(self, rows=rows) for rows in self.rows.readings()]
        pairs = zip(self.rows.readings(), self.test.readings(), strict=False)
        return [replace(self, rows=rows, test=test) for rows, test in pairs]

    def indexed_by_label(self, outputs: int) -> Self:
        """For a model with outputs to spare: each label is the index of its own output."""
        labels = torch.tensor(self.classes, device=self.rows.y.device)
        rows = replace(self.rows, y=labels[self.rows.y])
        test = None if self.test is None else replace(self.test, y=labels[self.test.y])
        return replace(self, rows=rows, test=test, classes=list(range(outputs)))


def federate(source: Source, experiment: Experiment) -> Federation:
    data = _with_defaults(experiment.data, source)
    parts = [source.train, *([source.test] if source.test else [])]
    require_alike(parts)
    as_classes = source.labelled or experiment.train.loss == "cross-entropy"
    targets, classes = encode_targets(parts, as_classes)
    if not classes and (data.partition in ("dirichlet", "shards") or data.imbalance > 1):
        raise InputError(
            'data.partition = "dirichlet" or "shards", and data.imbalance, need classes. '
            'With train.loss = "mse" these targets are numbers.'
        )
    labels = targets[0] if classes else np.zeros(len(targets[0]), np.int64)
    clients = _clients(source, labels, data, experiment.seed)

    scaling = _scaling(source.train.x, clients) if source.standardise else None
    dtype = getattr(torch, experiment.train.dtype)
    rows, *test = (_rows(part, y, dtype, scaling) for part, y in zip(parts, targets, strict=True))
    notes = source.notes
    if classes and (unseen := np.setdiff1d(targets[-1], labels)).size:
        names = ", ".join(repr(classes[index]) for index in unseen[:10])
        notes += (f"The test set has labels that no training row has: {names}.",)
    return Federation(data, rows, test[0] if test else None, clients, classes, scaling, notes)


def _with_defaults(data: DataSettings, source: Source) -> DataSettings:
    data = data.with_defaults(
        partition="files" if source.one_file_per_client else "iid",
        holdout=0.0 if source.test else 0.2,
    )
    if data.partition != "files":
        return data.with_defaults(clients=min(10, len(source.train.y)))
    if source.files is None:
        raise InputError('data.partition = "files" needs files, such as "sites/*.npz".')
    if data.clients not in (None, len(source.files)):
        raise InputError(
            f"data.clients is {data.clients}, but each of the {len(source.files)} files is one "
            'client. Remove data.clients, or pool the files with data.partition = "iid".'
        )
    return data.with_defaults(clients=len(source.files))


def _clients(source: Source, labels: Indices, data: DataSettings, seed: int) -> dict[str, Client]:
    kept = np.arange(len(labels))
    if data.imbalance > 1:
        kept = partition.long_tail(labels, data.imbalance, (seed, "long tail"))
    if data.partition == "files" and source.files:
        names = list(source.files)
        starts = np.cumsum([0, *source.files.values()])[:-1].tolist()
        shares = np.split(kept, np.searchsorted(kept, starts[1:]))
    else:
        shares = [np.sort(kept[share]) for share in _share_out(labels[kept], data, seed)]
        names, starts = [str(index) for index in range(len(shares))], [0] * len(shares)
    clients = {}
    for name, rows, start in zip(names, shares, starts, strict=True):
        if not len(rows):
            raise InputError(f"data.imbalance leaves the client {name!r} no rows. Lower it.")
        aside = {}
        total = len(rows)
        for role, share in (("holdout", data.holdout or 0), ("validation", data.validation)):
            count = min(int(total * share + 0.5), len(rows) - 1)
            rest, chosen = partition.set_aside(labels[rows], count, (seed, role, name))
            rows, aside[role] = rows[rest], rows[chosen]
        if data.rows_per_client:
            chosen = draws.permutation((seed, "kept", name), len(rows))[: data.rows_per_client]
            rows = rows[np.sort(chosen)]
        clients[name] = Client(rows, aside["validation"], aside["holdout"], start)
    return clients


def _share_out(labels: Indices, data: DataSettings, seed: int) -> list[Indices]:
    assert data.clients is not None
    if data.clients > len(labels):
        after = " once data.imbalance is applied" if data.imbalance > 1 else ""
        raise InputError(
            f"data.clients is {data.clients}, but there are only {len(labels)} rows{after}. "
            "Every client needs at least one."
        )
    key = (seed, "partition")
    if data.partition == "dirichlet":
        return partition.dirichlet(labels, data.clients, data.alpha, key)
    if data.partition == "shards":
        return partition.shards(labels, data.clients, data.shards_per_client, key)
    return partition.iid(labels, data.clients, key)


def _scaling(x: Array, clients: dict[str, Client]) -> dict[str, list[float]]:
    """From each client's count and sums over its training rows: no row needs to be pooled."""
    count = sum(len(client.train) for client in clients.values())
    mean = np.sum([x[client.train].sum(0) for client in clients.values()], axis=0) / count
    squares = np.sum([((x[client.train] - mean) ** 2).sum(0) for client in clients.values()], 0)
    scale = np.sqrt(squares / count)
    return {"mean": mean.tolist(), "scale": np.where(scale > 0, scale, 1).tolist()}


def _rows(
    examples: Examples, y: Array, dtype: torch.dtype, scaling: dict[str, list[float]] | None
) -> Rows:
    x = (examples.x - scaling["mean"]) / scaling["scale"] if scaling else examples.x

    def tensor(values: Array) -> torch.Tensor:
        stored = torch.from_numpy(values)
        if not stored.is_floating_point() or stored.dtype == dtype:
            return stored
        if not (converted := stored.to(dtype)).isfinite().all():
            raise InputError(f"{examples.origin}: has values too large for float32. Rescale them.")
        return converted

    return Rows(tensor(x), tensor(y), dtype)
