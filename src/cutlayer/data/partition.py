"""Ways to share rows among clients. Each takes labels and gives positions among them."""

import numpy as np

from cutlayer import draws
from cutlayer.draws import Indices, Key
from cutlayer.errors import InputError


def iid(labels: Indices, clients: int, key: Key) -> list[Indices]:
    return np.array_split(draws.permutation(key, len(labels)), clients)


def dirichlet(labels: Indices, clients: int, alpha: float, key: Key) -> list[Indices]:
    """Each class is shared out by its own draw from Dir(alpha).

    A client left empty takes one row from the largest. Drawing again might never end.
    """
    owners = np.empty(len(labels), np.int64)
    alpha = min(max(alpha, 1e-100), 1e100)
    for label, rows in enumerate(_shuffled_classes(labels, key)):
        random = draws.generator((*key, "shares", label))
        # Gamma(a) = Gamma(a + 1) * U^(1/a), in logarithms so that a small alpha cannot give 0/0.
        logs = np.log(random.gamma(alpha + 1, size=clients))
        logs -= random.exponential(size=clients) / alpha
        ends = np.cumsum(np.exp(logs - logs.max()))
        counts = np.diff(np.rint(ends / ends[-1] * len(rows)).astype(np.int64), prepend=0)
        owners[rows] = np.repeat(np.arange(clients), counts)
    order = draws.permutation((*key, "spare"), len(labels))
    sizes = np.bincount(owners, minlength=clients)
    parts = np.split(order[np.argsort(owners[order], kind="stable")], np.cumsum(sizes)[:-1])
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        parts[empty], parts[largest] = parts[largest][:1], parts[largest][1:]
        sizes[largest] -= 1
    return parts


def shards(labels: Indices, clients: int, per_client: int, key: Key) -> list[Indices]:
    """Sort by label, cut into equal shards and deal them out."""
    count = clients * per_client
    if count > len(labels):
        raise InputError(
            f"{clients:,} clients with {per_client} shards each need {count:,} rows, and there "
            f"are {len(labels):,}. Lower data.clients or data.shards_per_client."
        )
    pieces = np.array_split(np.argsort(labels, kind="stable"), count)
    hands = draws.permutation(key, count).reshape(clients, per_client)
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def long_tail(labels: Indices, imbalance: float, key: Key) -> Indices:
    """Of C classes, class j keeps floor(n * imbalance^(-j/(C-1))) rows; n is the smallest class."""
    classes = _shuffled_classes(labels, key)
    smallest = min(map(len, classes))
    exact = smallest * imbalance ** -np.linspace(0, 1, len(classes))
    counts = np.floor(exact + 1e-9).astype(np.int64)  # 49 * 49**-1 is just below 1
    if counts[-1] == 0:
        raise InputError(
            f"data.imbalance = {imbalance:g} leaves the last class no rows. The smallest class "
            f"has {smallest} rows, so the most it can be is {smallest}."
        )
    return np.sort(np.concatenate([rows[:n] for rows, n in zip(classes, counts, strict=True)]))


def set_aside(labels: Indices, count: int, key: Key) -> tuple[Indices, Indices]:
    """The rest, and `count` rows among which each class has its share to within one row."""
    chosen = np.zeros(len(labels), bool)
    if count:
        random = draws.uniform(key, len(labels) + 1)
        by_class = np.lexsort((random[1:], labels))
        offset = int(random[0] * len(labels))
        chosen[by_class[(np.arange(count) * len(labels) + offset) // count]] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def _shuffled_classes(labels: Indices, key: Key) -> list[Indices]:
    order = np.lexsort((draws.uniform(key, len(labels)), labels))
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
