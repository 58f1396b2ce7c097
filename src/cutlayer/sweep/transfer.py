"""A run folder as a value, for machines that have no disk in common."""

import shutil
from pathlib import Path

from cutlayer.training import RunFolder, storage

Files = dict[str, bytes]


def read_files(folder: Path) -> Files:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_files(folder: Path, files: Files) -> None:
    """In such a way that a kill at any point leaves a folder that can be resumed."""
    if not files:
        return
    run = RunFolder(folder)
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    if target != folder:
        shutil.rmtree(target, ignore_errors=True)
    # The checkpoint must never be ahead of the metrics, nor the summary of anything else.
    last = {run.checkpoint.name: 1, run.summary.name: 2, "report.html": 3}
    for name in sorted(files, key=lambda name: last.get(name, 0)):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(target / name) as draft:
            draft.write_bytes(files[name])
    target.rename(folder)
