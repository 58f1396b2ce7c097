"""A worker for each core. Small operations gain little from threads within them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """Results in the tasks' order, whichever finishes first, with few waiting at a time."""
    pending: deque[Future[Result]] = deque()
    before = torch.get_num_threads()
    # The caller's own helper threads would spin on the workers' cores between its operations.
    torch.set_num_threads(1)
    try:
        for task in tasks:
            pending.append(_pool(workers, os.getpid()).submit(work, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        torch.set_num_threads(before)


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Kept, since each thread caches its convolution kernels. A forked process needs its own."""
    return ThreadPoolExecutor(workers, "cutlayer", initializer=_use_one_core)


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first use of torch would undo the next line
    torch.set_num_threads(1)
