"""Tables: the scores on public data, and how loading grows with the rows.

    python -m benchmarks.tables scores FOLDER
    python -m benchmarks.tables folds FOLDER
    python -m benchmarks.tables loading

FOLDER holds heart_disease/, bank_marketing/ and credit_default/, as UCI and Kaggle publish them.
For `folds` it holds titanic/train.csv, formats/electric.sav and formats/auto8.dta.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import cutlayer
from cutlayer.config import validate
from cutlayer.data import federate, read_source

SEEDS, ROWS = range(5), (250_000, 500_000, 1_000_000)


def aucs(settings: dict[str, Any]) -> np.ndarray:
    settings = settings | {"sweep.seed": list(SEEDS), "data.compare": False, "train.eval_every": 0}
    with tempfile.TemporaryDirectory() as out:
        sweep = cutlayer.run(settings, out=out, workers=1, report=False, progress=False)
        return np.array([cell.summary["auc"] for cell in sweep.cells])


def scores(folder: Path) -> None:
    heart = {"data.source": folder / "heart_disease/processed.*.data", "data.label": "13 > 0"}
    methods = ("central", "ssl", "sfl-v1", "fedavg")
    found = {name: aucs(heart | {"method.name": name}) for name in methods}
    for file in ("bank_marketing/bank.csv", "credit_default/UCI_Credit_Card.csv"):
        found[Path(file).name] = aucs({"data.source": folder / file})
    for name, own in found.items():
        line = f"{name}: AUC {own.mean():.3f}, from {own.min():.3f} to {own.max():.3f}"
        if name in methods[1:]:
            line += f"; at worst {(own - found['central']).min():+.3f} against central"
        print(line)


def folds(folder: Path) -> None:
    outcomes = ["CHD", "VITAL10", "FIRSTCHD", "DAYOFWK"]
    files = {"Survived": "titanic/train.csv", "foreign": "formats/auto8.dta"}
    for label, file in (files | dict.fromkeys(outcomes[:2], "formats/electric.sav")).items():
        leaks = [name for name in outcomes if name != label and label in outcomes]
        data = {"data.source": folder / file, "data.label": label, "data.ignore": leaks}
        own = aucs(data | {"data.folds": 5})
        print(f"{label}: AUC {own.mean():.3f}, from {own.min():.3f} to {own.max():.3f}")


def write_table(path: Path, rows: int) -> None:
    """Ten numbers with 5% missing, five categories, a site and a label."""
    random = np.random.default_rng(0)
    numbers = np.where(random.random((10, rows)) < 0.05, np.nan, random.normal(50, 9, (10, rows)))
    columns = {f"n{i}": pl.Series(own.round(2), nan_to_null=True) for i, own in enumerate(numbers)}
    words = pl.Series(["north", "south", "east", "west"])
    for name in (*(f"c{index}" for index in range(5)), "site", "label"):
        columns[name] = words.gather(random.integers(0, 4, rows))
    pl.DataFrame(columns).write_csv(path)


def load(path: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of the peak memory in MB, from the file to encoded clients."""

    def peak() -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

    experiment = validate({"data.source": str(path), "data.site": "site"})
    seconds, memory = time.process_time(), peak()
    federate(read_source(experiment.data, None, None), experiment)
    return time.process_time() - seconds, peak() - memory


def loading() -> None:
    # A process for each task, since a peak never falls.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        for rows in ROWS:
            pool.submit(write_table, path, rows).result()
            seconds, memory = pool.submit(load, path).result()
            size = path.stat().st_size / 1e6
            print(f"{rows:,} rows, {size:.0f} MB: {seconds:.1f} s of CPU, {memory:.0f} MB")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["scores", folder]:
            scores(Path(folder).absolute())
        case ["folds", folder]:
            folds(Path(folder).absolute())
        case ["loading"]:
            loading()
        case _:
            sys.exit(__doc__)
