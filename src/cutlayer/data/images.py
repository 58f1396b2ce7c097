"""This module reads image files, and folders that hold a folder of them for each class."""

import hashlib
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from cutlayer.config import DataSettings
from cutlayer.data import rows
from cutlayer.data.readers import LazyInputs
from cutlayer.data.source import Array, Examples, Source, counts_by_stem, each
from cutlayer.errors import InputError, describe

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_LARGEST_KEPT, _LARGEST_FITTED, _MOST_FAULTS = 512, 224, 20
TEST_FOLDERS = ("test", "val", "valid", "validation")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)

_ImageShape = tuple[int, ...]  # channels, height, width
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ImageFiles:
    """This reader gives files as uint8 pixels of one shape: upright, scaled and centre-cropped."""

    paths: Sequence[Path]
    shape: _ImageShape

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> Array:
        channels, height, width = self.shape
        with opened(self.paths[row]) as stored:
            image = _eight_bit(ImageOps.exif_transpose(stored))
            image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth, without the hidden ones."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link leads back here
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        found += [Path(parent, name) for name in names if _is_visible(name)]
    return sorted(found)


def read_image_folders(
    folders: Sequence[Path],
    tests: Sequence[Path],
    settings: DataSettings,
    shape: _ImageShape | None = None,
) -> Source:
    """Read each folder as a site. One that holds `train` and `test` brings its own test set."""
    trains, own_tests = zip(*map(_train_and_test, folders), strict=True)
    tests = tests or [folder for folder in own_tests if folder]
    notes = [f"The test set is {folder}." for folder in tests if folder in own_tests]
    listed = each([*trains, *tests], lambda folder: _labelled(folder, notes))
    paths = [path for files in listed for path in files]
    labels = np.array([label for files in listed for label in files.values()])
    if all(label.isdecimal() and len(label) < 18 for label in set(labels)):
        labels = labels.astype(np.int64)
    count = sum(map(len, listed[: len(trains)]))

    notes.append(f"Read {count:,} images in {len(set(labels[:count])):,} classes.")
    _, shape = own_and_common_shapes(paths, count, settings, notes, shape)
    train, test = train_and_test_examples(paths, shape, labels, count, settings, notes)
    return Source(
        train=train,
        test=test,
        files={folder.stem: len(files) for folder, files in zip(folders, listed, strict=False)},
        test_files=counts_by_stem(tests, [len(files) for files in listed[len(trains) :]]),
        labelled=True,
        notes=tuple(notes),
    )


def own_and_common_shapes(
    paths: Sequence[Path],
    count: int,
    settings: DataSettings,
    notes: list[str],
    trained: _ImageShape | None = None,
) -> tuple[list[_ImageShape], _ImageShape]:
    """Return each image's shape, and a trained model's or else what the first `count` suggest."""
    shapes = each_file(paths, _shape)
    shape = trained or _common_shape(shapes[:count], settings.image_size)
    if changed := sum(own[1:] != shape[1:] for own in shapes):
        advice = "" if trained else " data.image_size sets that size."
        notes.append(f"{changed:,} images are scaled and cropped to {shape[1]}×{shape[2]}.{advice}")
    return shapes, shape


def train_and_test_examples(
    paths: Sequence[Path],
    shape: _ImageShape,
    y: Array,
    count: int,
    settings: DataSettings,
    notes: list[str],
) -> tuple[Examples, Examples | None]:
    """Read the first `count` images for training, and any others for testing."""
    held = len(paths) * int(np.prod(shape)) <= rows.MOST_BYTES_HELD
    if not held:
        notes.append("They are read from their files a batch at a time.")
    train = _examples(settings.source, ImageFiles(paths[:count], shape), y[:count], held)
    test = _examples("the test images", ImageFiles(paths[count:], shape), y[count:], held)
    return train, test if len(paths) > count else None


def each_file(items: Iterable[_Item], read: Callable[[_Item], _Result]) -> list[_Result]:
    """Read every item as `each` does, but name only the first faults."""
    try:
        return each(items, read)
    except InputError as error:
        count = len(error.faults) - _MOST_FAULTS
        more = [f"So are {count:,} more."] if count > 0 else []
        raise InputError(*error.faults[:_MOST_FAULTS], *more) from error


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _train_and_test(folder: Path) -> tuple[Path, Path | None]:
    inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    train = inside.get("train")
    # "train" may also be a class, beside "bus". Then it holds images, and not folders.
    if train is None or any(map(is_image, train.iterdir())):
        return folder, None
    return train, next((inside[name] for name in TEST_FOLDERS if name in inside), None)


def _labelled(folder: Path, notes: list[str]) -> dict[Path, str]:
    labels, skipped = {}, []
    for path in files_under(folder):
        first, *rest = path.relative_to(folder).parts
        if rest and is_image(path):
            labels[path] = unicodedata.normalize("NFC", first)
        else:
            skipped.append(path)
    if not labels:
        others = [path.suffix for path in skipped if not is_image(path)]
        hint = f' For one file a client, write "{folder}/*{others[0]}".' if others else ""
        raise InputError(f"{folder} needs a folder of images for each class, and has none.{hint}")
    if skipped:
        notes.append(
            f"{folder.name}: skipped {len(skipped):,} file(s) that are not images in a class's "
            f"folder, such as {skipped[0].relative_to(folder)}."
        )
    return labels


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of its size, which is checked here
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels, which is the limit.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not a readable image ({describe(error)}).") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale to 8 bits and put on white. Pillow would clip, and show what transparency hides."""
    if image.mode.startswith(("I", "F")):
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not from 0 to {top}")
        return Image.fromarray(np.rint(values / top * 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _shape(path: Path) -> _ImageShape:
    """Read an image's shape from its file's header."""
    with opened(path) as image:
        # Asking a PNG for its EXIF would decode it.
        turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        channels = 1 if image.mode.partition(";")[0] in _GREY_MODES else 3
        return channels, *(image.size if turned else image.size[::-1])


def _common_shape(shapes: Sequence[_ImageShape], side: int | None) -> _ImageShape:
    channels = max(shape[0] for shape in shapes)
    size, count = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    if side is None and count > len(shapes) / 2 and max(size) <= _LARGEST_KEPT:
        return channels, *size
    side = side or min(_LARGEST_FITTED, int(np.median([min(shape[1:]) for shape in shapes])))
    return channels, side, side


def _examples(origin: str, images: ImageFiles, labels: Array, held: bool) -> Examples:
    x = np.empty((len(images) if held else 0, *images.shape), np.uint8)
    for row in range(len(x)):
        x[row] = images[row]
    if held:
        return Examples(origin, x, labels)
    listing = repr([images.shape, *((path.name, path.stat().st_size) for path in images.paths)])
    inputs = LazyInputs((images,), hashlib.sha256(listing.encode()).digest())
    return Examples(origin, x, labels, lazy=inputs)
