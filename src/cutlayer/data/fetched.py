"""Public image sets: found on disk, or else downloaded once."""

import os
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch

from cutlayer.data import formats
from cutlayer.data.npz import DAMAGE
from cutlayer.data.source import Source
from cutlayer.errors import InputError, describe

Reader = Callable[..., formats.Splits]


@dataclass(frozen=True)
class Published:
    address: str
    checksums: dict[str, str]  # MD5 by file name
    read: Reader
    other_forms: Sequence[tuple[Sequence[str], Reader]]


_IDX = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def _idx_set(address: str, *checksums: str) -> Published:
    unpacked = [name.removesuffix(".gz") for name in _IDX]
    files = dict(zip(_IDX, checksums, strict=True))
    return Published(address, files, formats.read_idx, [(unpacked, formats.read_idx)])


FETCHED = {
    "mnist": _idx_set(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _idx_set(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "usps": Published(
        "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/",
        {
            "usps.bz2": "ec16c51db3855ca6c91edd34d0e9b197",
            "usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118",
        },
        formats.read_usps_libsvm,
        [(("zip.train.gz", "zip.test.gz"), formats.read_usps_text)],
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": formats.CIFAR10_MD5},
        formats.read_cifar10_archive,
        [(("train.npz", "test.npz"), formats.read_npz_pair)],
    ),
}


def load_fetched(name: str) -> Source:
    published = FETCHED[name]
    roots = [os.environ.get("CUTLAYER_DATA"), pooch.os_cache("cutlayer")]
    folders = [Path(root).expanduser() / name for root in roots if root]
    for folder in folders:
        for files, read in ((list(published.checksums), published.read), *published.other_forms):
            if all((folder / file).is_file() for file in files):
                return _read(name, read, [folder / file for file in files])
    target = next((folder for folder in folders if _writable(folder)), folders[0])
    return _read(name, published.read, _download(name, published, target))


def _writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    # The mode bits too, since `os.access` lets root write to a folder marked read-only.
    return os.access(existing, os.W_OK) and bool(existing.stat().st_mode & 0o222)


def _download(name: str, published: Published, folder: Path) -> list[Path]:
    try:
        return [
            Path(pooch.retrieve(published.address + file, f"md5:{checksum}", file, folder))
            for file, checksum in published.checksums.items()
        ]
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.source: {name} is not on this machine, and downloading it failed "
            f"({describe(error):.200}). Get {', '.join(published.checksums)} from "
            f"{published.address} and put them in {folder}, or set CUTLAYER_DATA to a folder "
            f"that has them under {name}/."
        ) from error


def _read(name: str, read: Reader, files: list[Path]) -> Source:
    try:
        train, test = read(*files)
    except (*DAMAGE, tarfile.TarError) as error:
        raise InputError(
            f"The {name} files in {files[0].parent} are damaged ({describe(error)}). "
            "Replace them, or remove them to download them again."
        ) from error
    return Source(train, test, labelled=True)
