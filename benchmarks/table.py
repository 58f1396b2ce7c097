"""Markdown tables, printed a row at a time, and the medians that go in them."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.workloads import Timing


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def in_turn(turns: int, *contenders: Callable[[], Timing]) -> list[Timing]:
    """Each one's rounds over all turns. Taking turns spreads a machine's slow spells evenly."""
    runs = [[contender() for contender in contenders] for _ in range(turns)]
    return [_pooled(own) for own in zip(*runs, strict=True)]


def _pooled(runs: Sequence[Timing]) -> Timing:
    accuracy = statistics.fmean(run.accuracy for run in runs)
    return Timing([time for run in runs for time in run.round_ms], accuracy)
