"""Worker processes on this machine."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any, Self

import psutil

from cutlayer.pools.pool import Demand, Host, LostWorkerError, Result, Shared, Task, serve

_SECONDS_TO_SAVE = 10


class LocalPool:
    """Each worker has an executor to itself, so one that crashes takes only its own task along."""

    shares_disk = True

    def __init__(self, size: int) -> None:
        self.size, self._threads = size, ThreadPoolExecutor(size)
        self._workers, self._idle = [_Worker() for _ in range(size)], SimpleQueue[_Worker]()
        self._payloads: dict[str, bytes] = {}
        for worker in self._workers:
            self._idle.put(worker)

    def submit(
        self, work: Callable[[Host, Task], Result], shared: Shared[Host], task: Task, demand: Demand
    ) -> Future[Result]:
        if shared.token not in self._payloads:
            self._payloads[shared.token] = shared.pickled()
        return self._threads.submit(self._run, work, shared.token, task)

    def _run(self, work: Callable[[Any, Task], Result], token: str, task: Task) -> Result:
        worker = self._idle.get()
        try:
            return worker.run(work, token, self._payloads[token], task)
        finally:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.interrupt()
        for worker in self._workers:
            worker.close()


class _Worker:
    def __init__(self) -> None:
        self._busy, self._closing = threading.Lock(), False
        self._start()

    def _start(self) -> None:
        from loky import ProcessPoolExecutor

        self._executor, self._token = ProcessPoolExecutor(1), ""
        self._pid = self._executor.submit(_settle_in, os.getpid())

    def run(
        self, work: Callable[[Any, Task], Result], token: str, payload: bytes, task: Task
    ) -> Result:
        from loky import BrokenProcessPool

        fetch = partial(bytes, b"" if token == self._token else payload)
        with self._busy:
            try:
                self._pid.result()
                if self._closing:
                    raise KeyboardInterrupt
                self._token = ""
                result: Result = self._executor.submit(serve, work, token, fetch, task).result()
            except BrokenProcessPool as error:
                if not self._closing:
                    self._start()
                raise LostWorkerError(
                    "Its process crashed, or the system killed it for want of memory."
                ) from error
            self._token = token
            return result

    def interrupt(self) -> None:
        """So that a run saves its last whole round."""
        self._closing = True
        if self._busy.locked() and self._pid.done() and not self._pid.exception():
            with suppress(OSError):
                os.kill(self._pid.result(), signal.SIGTERM)

    def close(self) -> None:
        self._busy.acquire(timeout=_SECONDS_TO_SAVE if self._pid.done() else 0)
        self._executor.shutdown(kill_workers=True)


def _settle_in(parent: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on, and only once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.dup2(2, 1)  # a user's model may print, and standard output may have to be JSON
    threading.Thread(target=_end_with, args=(psutil.Process(parent),), daemon=True).start()
    import_module("cutlayer.api")  # seconds of work, done while the parent checks the cells
    return os.getpid()


def _end_with(parent: psutil.Process) -> None:
    """An orphan would go on writing, and hold the lock that a resumed sweep needs."""
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
