"""This module trains cells in this process, in others on this machine, or on a cluster."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from cutlayer.config import Cell, Experiment, label
from cutlayer.errors import CutlayerError, describe
from cutlayer.executors import Pool, Shared
from cutlayer.search.cross_validation import cross_validated, lacks_folds
from cutlayer.search.sweep.folder import SweepFolder
from cutlayer.training import Analysis, Inputs, Observer, RunFolder, storage, train_run
from cutlayer.training.analysis import RunSummary
from cutlayer.training.machine import demand_of
from cutlayer.training.run import is_finished

Files = dict[str, bytes]


class SweepObserver(Observer):
    def swept(self, stage: str, done: float, count: int) -> None:
        """Show that so many of this stage's cells are done, counting parts of those under way."""

    def entered(self, cell: Cell) -> None:
        """Show that the next run in this process is this cell's."""

    def returned(self, cell: Cell, summary: RunSummary) -> None:
        """Show that another process has trained this cell."""


@dataclass(frozen=True)
class CellWork:
    """This is what is done with every cell, wherever that happens."""

    analyses: Sequence[Analysis]
    afterwards: Callable[[Path], object] | None = None  # given the finished cell's folder

    def do(
        self, inputs: Inputs, experiment: Experiment, path: Path, observer: Observer
    ) -> RunSummary:
        def train(own: Experiment, folder: Path) -> RunSummary:
            work = self if folder == path else replace(self, analyses=())
            return work.train(own, inputs, RunFolder(folder), observer)

        try:
            summary = cross_validated(experiment, path, train, observer)
        except Exception as error:
            written = RunFolder(path).read_summary()
            failed = written and written["status"] != "complete"
            return written if written and failed else _failure(error)
        if self.afterwards:
            self.afterwards(path)
        return summary

    def train(
        self, experiment: Experiment, inputs: Inputs, folder: RunFolder, observer: Observer
    ) -> RunSummary:
        """Train or resume a cell, or one of its folds, which is given no analyses."""
        return train_run(experiment, inputs, folder, True, observer, self.analyses)

    def is_done(self, experiment: Experiment, summary: RunSummary) -> bool:
        """Say whether to skip a run. One that diverged would again. One that failed is retried."""
        if summary["status"] == "diverged":
            return bool(summary["rounds"] < experiment.train.rounds)
        return is_finished(experiment, summary, self.analyses) and not lacks_folds(
            experiment, summary
        )


def _failure(error: BaseException) -> RunSummary:
    reason = str(error) if isinstance(error, CutlayerError) else describe(error)
    return {"status": "failed", "error": reason}


class CellRunner:
    def __init__(
        self,
        work: CellWork,
        inputs: Inputs,
        folder: SweepFolder,
        observer: SweepObserver,
        pool: Pool | None,
    ) -> None:
        self._work, self._inputs, self._folder = work, inputs, folder
        self._observer, self._pool = observer, pool
        self._shared: dict[object, Shared[Inputs]] = {}
        self._tried: dict[Path, RunSummary] = {}

    def train(self, stage: str, cells: Sequence[Cell]) -> list[RunSummary]:
        """Train the cells and return their summaries. Finished cells are not set up again."""
        waiting = [cell for cell in cells if not self._is_known(cell)]
        done = len(cells) - len(waiting)

        def report(under_way: float = 0) -> None:
            self._observer.swept(stage, done + under_way, len(cells))

        report()
        trained = self._elsewhere(waiting, report) if self._pool else self._here(waiting)
        for cell, summary in trained:
            self._tried[self._path(cell)] = summary
            if summary["status"] != "complete":
                self._observer.note(f"{label(cell.values)}: {summary['error']}")
            done += 1
            report()
        return [self._tried[self._path(cell)] for cell in cells]

    def _path(self, cell: Cell) -> Path:
        return self._folder.run(cell).path

    def _is_known(self, cell: Cell) -> bool:
        summary = self._folder.run(cell).read_summary()
        if summary and self._work.is_done(cell.experiment, summary):
            self._tried.setdefault(self._path(cell), summary)
        return self._path(cell) in self._tried

    def _here(self, cells: Sequence[Cell]) -> Iterator[tuple[Cell, RunSummary]]:
        for cell in cells:
            self._observer.entered(cell)
            path = self._path(cell)
            yield cell, self._work.do(self._inputs, cell.experiment, path, self._observer)

    def _elsewhere(
        self, cells: Sequence[Cell], report: Callable[[float], None]
    ) -> Iterator[tuple[Cell, RunSummary]]:
        assert self._pool
        queue, running = iter(cells), dict[Future[tuple[RunSummary, Files]], Cell]()
        while True:
            # Enough to keep a cluster busy, and to make one that scales itself grow.
            for cell in islice(queue, 2 * self._pool.size - len(running)):
                running[self._submit(cell, self._pool)] = cell
            if not running:
                return
            finished, _ = wait(running, timeout=1, return_when=FIRST_COMPLETED)
            for future in finished:
                cell, error = running.pop(future), future.exception()
                summary, files = (_failure(error), {}) if error else future.result()
                _write_files(self._path(cell), files)
                self._observer.returned(cell, summary)
                yield cell, summary
            if not finished:
                report(sum(map(self._part_done, running.values())))

    def _submit(self, cell: Cell, pool: Pool) -> Future[tuple[RunSummary, Files]]:
        experiment, path = cell.experiment, self._path(cell)
        model = experiment.model
        reads = experiment.data.reading, model.name, model.weights, model.start_from
        if reads not in self._shared:
            packed = self._inputs.packed(experiment, pool.shares_disk)
            self._shared[reads] = Shared(lambda: packed)
        place = path.absolute() if pool.shares_disk else _read_files(path)
        work = partial(_in_a_worker, self._work, experiment)
        return pool.submit(work, self._shared[reads], place, demand_of(experiment.train))

    def _part_done(self, cell: Cell) -> float:
        metrics = self._folder.run(cell).metrics
        rounds = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return min(0.99, rounds / cell.experiment.train.rounds)


def _in_a_worker(
    work: CellWork, experiment: Experiment, inputs: Inputs, place: Path | Files
) -> tuple[RunSummary, Files]:
    """Train one cell. `place` is its folder, or else the files that are in it so far."""
    if isinstance(place, Path):
        return work.do(inputs, experiment, place, Observer()), {}
    with tempfile.TemporaryDirectory(prefix="cutlayer-") as scratch:
        folder = Path(scratch, "cell")
        _write_files(folder, place)
        return work.do(inputs, experiment, folder, Observer()), _read_files(folder)


def _read_files(folder: Path) -> Files:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _write_files(folder: Path, files: Files) -> None:
    """Write the files so that a kill at any point leaves a folder that can be resumed."""
    if not files:
        return
    run = RunFolder(folder)
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    if target != folder:
        shutil.rmtree(target, ignore_errors=True)
    # The checkpoint must never be ahead of the metrics, nor the summary of anything else.
    last = {run.checkpoint.name: 1, run.summary.name: 2, "report.html": 3}
    for name in sorted(files, key=lambda name: (last.get(Path(name).name, 0), -len(name))):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(target / name) as draft:
            draft.write_bytes(files[name])
    target.rename(folder)
