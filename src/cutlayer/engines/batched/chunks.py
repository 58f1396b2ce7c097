"""Which clients share a stack, and which of them take a step together."""

import itertools
from collections.abc import Iterator, Sequence

from cutlayer.plan import Visit


def chunked(visits: Sequence[Visit], most: int, workers: int) -> list[Sequence[Visit]]:
    """Near-equal chunks of at most `most` visits, as many for each worker where that can be."""
    count = min(len(visits), -(-len(visits) // (most * workers)) * workers)
    bounds = [len(visits) * index // count for index in range(count + 1)]
    return [visits[first:last] for first, last in itertools.pairwise(bounds)]


def runs(chunk: Sequence[Visit], step: int, twins: int) -> Iterator[tuple[list[Visit], slice]]:
    """Neighbours with one batch size and step size, a visit for each copy, and their place.

    Stacking only those needs no padding, so batch norm sees exactly its own rows.
    """
    kinds = [(len(v.batches[step]), v.rates[step]) if step < len(v.rates) else None for v in chunk]
    last = 0
    for kind, group in itertools.groupby(kinds):
        first, last = last, last + len(list(group))
        if kind:
            copies = [visit for visit in chunk[first:last] for _ in range(twins)]
            yield copies, slice(first * twins, last * twins)


def largest_batch(visits: Sequence[Visit]) -> int:
    return max(max(map(len, visit.batches)) for visit in visits)
