"""This module reads a folder of images that lies beside a folder of their masks."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cutlayer import memory
from cutlayer.config import DataSettings
from cutlayer.data import images
from cutlayer.data.source import Array, Source, counts_by_stem, each
from cutlayer.errors import InputError

_MASK_FOLDERS = ("masks", "labels", "annotations")
_TRAIN_FOLDERS = ("train", "training")
_SUFFIX = re.compile(r"[-_. ]?(masks?|seg|segmentation|labels?|labelids|gt|anno|annotation)$")
_MOST_VALUES, _MOST_VALUES_OF_A_JPEG = 64, 2  # in one file
_MOST_NAMED, _MOST_COLOURS_SHOWN = 5, 12
_GREY = 0x010101  # a grey's colour is its value times this


@dataclass(frozen=True)
class _Folders:
    images: Path
    masks: Path


@dataclass(frozen=True)
class _Mask:
    values: Array  # greys, indices into the palette, or colours as 0xRRGGBB
    palette: tuple[int, ...] | None = None  # each index's colour
    is_grey: bool = False

    def colours(self) -> Array:
        if self.palette is not None:
            return np.array(self.palette, np.int32)[self.values]
        return self.values.astype(np.int32) * _GREY if self.is_grey else self.values


def has_masks(folder: Path) -> bool:
    return _beside(_inside(folder).get("train", folder)) is not None or _beside(folder) is not None


def images_beside_masks(folder: Path) -> Path:
    """Return the folder's images/ if it has masks too, and else the folder."""
    found = _beside(folder)
    return found.images if found else folder


def read_mask_folders(
    folders: Sequence[Path],
    tests: Sequence[Path],
    settings: DataSettings,
    shape: tuple[int, ...] | None = None,
) -> Source:
    """Read each folder as a site, with a mask as each image's target."""
    trains, own_tests = zip(*each(folders, _train_and_test), strict=True)
    tested = [test or train for train, test in each(tests, _train_and_test)]
    notes = [] if tests else [f"The test set is {own.images}." for own in own_tests if own]
    parts = [*trains, *(tested or filter(None, own_tests))]
    listed = each(parts, lambda own: _matched(own, notes))
    pairs = [pair for own in listed for pair in own.items()]
    paths, count = [image for image, _ in pairs], sum(map(len, listed[: len(trains)]))

    notes.append(f"Read {count:,} images, each with its mask.")
    shapes, shape = images.own_and_common_shapes(paths, count, settings, notes, shape)
    needed = 9 * len(pairs) * shape[1] * shape[2]
    memory.require(needed, f"Reading {len(pairs):,} masks", "Lower data.image_size.")
    masks = images.each_file(range(len(pairs)), lambda row: _read(*pairs[row], shapes[row], shape))
    train, test = images.train_and_test_examples(
        paths, shape, _classes(masks, notes), count, settings, notes
    )
    sizes = [len(own) for own in listed]
    return Source(
        train=train,
        test=test,
        files={folder.stem: size for folder, size in zip(folders, sizes, strict=False)},
        test_files=counts_by_stem(tests, sizes[len(trains) :]) if tests else None,
        notes=tuple(notes),
    )


def _inside(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}


def _beside(folder: Path) -> _Folders | None:
    inside = _inside(folder)
    masks = next((inside[name] for name in _MASK_FOLDERS if name in inside), None)
    return _Folders(inside["images"], masks) if masks and "images" in inside else None


def _train_and_test(folder: Path) -> tuple[_Folders, _Folders | None]:
    """Find images/ and masks/, with train/ and test/ either around them or inside them."""
    if (found := _beside(folder)) is None:
        inside = _inside(folder)
        if "train" not in inside or (train := _beside(inside["train"])) is None:
            raise InputError(f"{folder} needs images/ and masks/, as the other folders have.")
        test = next((inside[name] for name in images.TEST_FOLDERS if name in inside), None)
        return train, _train_and_test(test)[0] if test else None
    left, right = _inside(found.images), _inside(found.masks)

    def first_of(names: Sequence[str]) -> _Folders | None:
        return next((_Folders(left[n], right[n]) for n in names if n in left and n in right), None)

    train = first_of(_TRAIN_FOLDERS)
    return (train, first_of(images.TEST_FOLDERS)) if train else (found, None)


def _matched(folders: _Folders, notes: list[str]) -> dict[Path, Path]:
    """Pair each image with the mask that has its name, with or without a suffix such as _mask."""
    pictures, masks = (_by_name(folder, notes) for folder in (folders.images, folders.masks))
    pairs: dict[Path, Path] = {}
    alone = []
    for name, mask in masks.items():
        image = pictures.get(name) or pictures.get(_SUFFIX.sub("", name))
        if image is None:
            alone.append(mask)
        elif pairs.setdefault(image, mask) != mask:
            raise InputError(f"{image} has two masks: {pairs[image].name} and {mask.name}.")
    faults = [
        *_unmatched([own for own in pictures.values() if own not in pairs], "mask", folders.masks),
        *_unmatched(alone, "image", folders.images),
    ]
    if faults:
        raise InputError(*faults)
    return dict(sorted(pairs.items()))


def _by_name(folder: Path, notes: list[str]) -> dict[str, Path]:
    files = images.files_under(folder)
    named: dict[str, Path] = {}
    for path in filter(images.is_image, files):
        name = unicodedata.normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())
        if (other := named.setdefault(name.lower(), path)) != path:
            raise InputError(f"{other} and {path.name} have one name, so they cannot be matched.")
    if not named:
        raise InputError(f"{folder} holds no image. Images and masks must both be image files.")
    if skipped := len(files) - len(named):
        notes.append(f"{folder}: skipped {skipped:,} file(s) that are not images.")
    return named


def _unmatched(paths: Sequence[Path], lack: str, other: Path) -> Iterator[str]:
    for path in paths[:_MOST_NAMED]:
        yield f"{path} has no {lack} of that name in {other}."
    if len(paths) > _MOST_NAMED:
        yield f"{len(paths) - _MOST_NAMED:,} more files have no {lack} in {other}."


def _read(image: Path, path: Path, own: Sequence[int], shape: Sequence[int]) -> _Mask:
    """Read a mask, scaled and cropped as its image is, but by nearest neighbour."""
    with images.opened(path) as stored:
        mask = ImageOps.exif_transpose(stored)
        if abs(mask.width * own[1] - mask.height * own[2]) > max(*mask.size, *own[1:]):
            raise InputError(
                f"{path} is {mask.height}×{mask.width}, and {image.name} is {own[1]}×{own[2]}, so "
                "the mask does not cover its image."
            )
        most = _MOST_VALUES_OF_A_JPEG if stored.format == "JPEG" else _MOST_VALUES
        if (count := len(np.unique(_pixels(mask).values))) > most:
            raise InputError(
                f"{path} has {count:,} different values, as a mask has once it is saved as JPEG or "
                "smoothed. Save masks as PNG, with one value for each class."
            )
        return _pixels(ImageOps.fit(mask, (shape[2], shape[1]), Image.Resampling.NEAREST))


def _pixels(mask: Image.Image) -> _Mask:
    if mask.mode == "P":
        palette = _packed(np.reshape(mask.getpalette() or [], (-1, 3))).tolist()
        return _Mask(np.asarray(mask), (*palette, *[0] * (256 - len(palette))))
    if mask.mode.startswith(("I", "F")):
        if ((values := np.asarray(mask)) % 1).any():
            raise ValueError("a mask's values must be whole numbers")
        return _Mask(values.astype(np.int32), is_grey=True)
    if mask.mode in ("1", "L"):
        return _Mask(np.asarray(mask.convert("L")), is_grey=True)
    pixels = np.asarray(mask.convert("RGBA"))
    return _Mask(np.where(pixels[..., 3] > 0, _packed(pixels), 0))


def _packed(colours: Array) -> Array:
    return np.asarray(colours[..., :3] @ np.array([1 << 16, 1 << 8, 1]), np.int32)


def _classes(masks: Sequence[_Mask], notes: list[str]) -> Array:
    """Use greys, or the indices of a palette that all share. Otherwise use the colours."""
    palettes = {mask.palette for mask in masks}
    if all(mask.is_grey for mask in masks) or (len(palettes) == 1 and None not in palettes):
        return np.stack([mask.values for mask in masks])
    if any(mask.is_grey and mask.values.max() > 255 for mask in masks):
        raise InputError("Some masks have 16 bits and others have colours. Save them all alike.")
    colours = np.stack([mask.colours() for mask in masks])
    found = np.unique(colours)
    if not (found % _GREY).any():
        return np.asarray(colours // _GREY, np.uint8)
    shown = ", ".join(f"{colour} is #{colour:06x}" for colour in found[:_MOST_COLOURS_SHOWN])
    notes.append(f"Each of the masks' {len(found):,} colours is a class, named by number: {shown}.")
    return colours
