"""Where results go when the caller does not say."""

import itertools
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from os import PathLike
from pathlib import Path

from cutlayer.errors import InputError

Location = str | PathLike[str]


@contextmanager
def output_folder(out: Location | None, name: str) -> Iterator[Path]:
    """`out`, or else a new folder under `runs/`, which goes again if nothing is written to it."""
    if out is not None:
        yield Path(out).expanduser()
        return
    had_runs = Path("runs").exists()
    folder = _reserve(f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
            if not had_runs:
                folder.parent.rmdir()


@contextmanager
def resumable_folder(out: Location | None, source: object) -> Iterator[Path]:
    """The same, named after the experiment's file. An interrupt learns how to continue."""
    with output_folder(out, source.stem if isinstance(source, Path) else "run") as folder:
        try:
            yield folder
        except KeyboardInterrupt as interrupt:
            if folder.exists() and any(folder.iterdir()):
                interrupt.add_note(f"Continue with --out {shlex.quote(str(folder))} --resume")
            raise


def _reserve(stem: str) -> Path:
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if not folder.exists():
                raise InputError(f"Cannot make {folder}: {error.strerror}. Use --out.") from error
        else:
            break
    return folder
