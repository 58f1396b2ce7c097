"""What `data.source` and `data.test` name."""

import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cutlayer.data.built_in import BUILT_IN
from cutlayer.data.fetched import FETCHED, load_fetched
from cutlayer.data.npz import read_npz
from cutlayer.data.source import Examples, Source, joined
from cutlayer.errors import InputError, unknown_choice
from cutlayer.experiment import IN_MEMORY, DataSettings, Fault, is_glob

_NAMES = (*BUILT_IN, *FETCHED)


def source_faults(data: DataSettings) -> Iterator[Fault]:
    """What can be seen to be wrong without reading any rows."""
    for key, value in (("data.source", data.source), ("data.test", data.test)):
        if value is None or value == IN_MEMORY or value in _NAMES:
            continue
        files = _matches(value)
        if not Path(value).is_absolute():
            yield Fault((key,), unknown_choice(key, value, _NAMES) + " Or give an .npz file.")
        elif not files:
            yield Fault((key,), f"{key}: there is no file {value}.")
        elif other := next((file for file in files if file.suffix.lower() != ".npz"), None):
            hint = f' For one file a client, write "{other}/*.npz".' if other.is_dir() else ""
            yield Fault((key,), f"{key}: {other} is not an .npz file.{hint}")


def load_source(source: str, test: str | None) -> Source:
    test_files = _matches(test) if test else []
    if source in BUILT_IN:
        loaded = BUILT_IN[source]()
    elif source in FETCHED:
        loaded = load_fetched(source)
    else:
        loaded = _load_files(source, test_files)
    if test is None:
        return loaded
    parts = [own_test or rows for rows, own_test in _read_all(test_files)]
    return replace(loaded, test=joined(parts, test))


def _matches(pattern: str) -> list[Path]:
    if not is_glob(pattern):
        return [Path(pattern)] if Path(pattern).exists() else []
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207 - Path.glob refuses absolute patterns
    return sorted(map(Path, found), key=lambda path: (path.stem, path))


def _load_files(pattern: str, test_files: list[Path]) -> Source:
    files, notes = _matches(pattern), []
    if is_glob(pattern):
        tested = {file.resolve() for file in test_files}
        for file in [file for file in files if file.resolve() in tested]:
            files.remove(file)
            notes.append(f"{file.name} is the test set, so it is not trained on.")
    if not files:
        raise InputError(f"data.source: {pattern} matches no file but the test set.")
    stem, count = Counter(file.stem for file in files).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"data.source: {count} files are named {stem!r}. A client takes its file's name, "
            "so give each file its own."
        )
    parts = _read_all(files)
    tests = [test for _, test in parts if test]
    return Source(
        train=joined([train for train, _ in parts], pattern),
        test=joined(tests, pattern) if tests else None,
        files={file.stem: len(train.y) for file, (train, _) in zip(files, parts, strict=True)},
        one_file_per_client=is_glob(pattern),
        notes=tuple(notes),
    )


def _read_all(files: list[Path]) -> list[tuple[Examples, Examples | None]]:
    parts, faults = [], list[str]()
    for file in files:
        try:
            parts.append(read_npz(file))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*faults)
    return parts
