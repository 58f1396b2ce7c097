"""What is refused before any cell trains, and how many cells can train at once."""

from collections.abc import Iterator

from cutlayer import memory
from cutlayer.errors import InputError
from cutlayer.experiment import Cell, Grid
from cutlayer.sweep.comparison import baseline_of
from cutlayer.sweep.folder import SweepFolder
from cutlayer.sweep.scores import score_fault
from cutlayer.sweep.tuning import without
from cutlayer.training import Extension, Inputs, check_run
from cutlayer.training.footprint import needs
from cutlayer.training.setup import Setup

_PROCESS_BYTES = 500_000_000  # the libraries alone


def check_sweep(grid: Grid, inputs: Inputs, folder: SweepFolder, extension: Extension) -> int:
    """Returns the number of cells that fit in memory side by side."""
    baseline_of(grid)
    faults: list[str] = []
    most = _PROCESS_BYTES
    for cell in _representatives(grid, folder):
        try:
            setup = check_run(cell.experiment, inputs, folder.run(cell), True, extension)
        except InputError as error:
            faults += error.faults
            continue
        faults += _score_faults(grid, setup)
        data = sum(tensor.nbytes for tensor in setup.job.federation.rows.fingerprint())
        run = sum(needs(setup.experiment, setup.method, setup.job).values())
        most = max(most, _PROCESS_BYTES + 3 * data + run + extension.more_bytes(setup))
    if faults:
        raise InputError(*faults)
    return max(1, memory.available() // most)


def _representatives(grid: Grid, folder: SweepFolder) -> list[Cell]:
    """One for the cells that differ only in seed and step size, since setting one up takes a while.

    It is one that has begun, if any has, so that a changed setting or file is noticed.
    """
    chosen: dict[str, Cell] = {}
    for cell in sorted(grid.cells, key=lambda cell: not folder.run(cell).checkpoint.exists()):
        chosen.setdefault(repr(without(cell.values, ["seed", "train.lr"])), cell)
    return list(chosen.values())


def _score_faults(grid: Grid, setup: Setup) -> Iterator[str]:
    federation, score = setup.job.federation, grid.compare.score
    if grid.tuning and not any(len(client.validation) for client in federation.clients.values()):
        yield "tune: no client has a validation row to tune on. Raise data.validation."
    if fault := score_fault(score, len(federation.classes)):
        yield fault
