"""Plain text files, with one text on each line."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cutlayer.data.source import Array, Examples, Form, Source, each
from cutlayer.data.text_files import TextFile, read_text
from cutlayer.errors import InputError
from cutlayer.experiment import DataSettings


def read_corpus(paths: Sequence[Path], tests: Sequence[Path], settings: DataSettings) -> Source:
    files = each([*paths, *tests], read_text)
    texts = each(files, lines_of)

    def examples(origin: str, parts: Sequence[Array]) -> Examples:
        x = np.concatenate(parts)
        return Examples(origin, x, np.zeros(len(x), np.int64))

    train = examples(settings.source, texts[: len(paths)])
    read = f"Read {len(train.y):,} texts, one from each line that is not empty."
    return Source(
        train=train,
        test=examples(str(settings.test), texts[len(paths) :]) if tests else None,
        files={path.stem: len(own) for path, own in zip(paths, texts, strict=False)},
        notes=(read, *(note for file in files for note in file.notes)),
        form=Form(columns=["text"], text="text"),
        groups=text_groups(train.x, None),
    )


def lines_of(file: TextFile) -> Array:
    texts = [text for line in file.lines() if (text := line.strip())]
    if not texts:
        raise InputError(f"{file.path} is empty.")
    return np.array(texts, object)


def text_groups(texts: Array, groups: Array | None) -> Array:
    """Equal texts are one group, whatever their case and spacing. So are groups that share one."""
    numbers: dict[str, int] = {}
    keys = (" ".join(unicodedata.normalize("NFKC", text).lower().split()) for text in texts)
    same = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    if groups is None:
        return same
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    others = len(numbers) + np.unique(groups, return_inverse=True)[1]
    links = coo_array((np.ones(len(same)), (same, others)), shape=(others.max() + 1,) * 2)
    return np.asarray(connected_components(links, directed=False)[1][same])
