"""Readers for the files in which the public image sets are published."""

import bz2
import gzip
import hashlib
import pickle
import tarfile
from pathlib import Path

import numpy as np

from cutlayer.data.npz import read_npz
from cutlayer.data.source import Array, Examples, checked_examples, joined

Splits = tuple[Examples, Examples]
CIFAR10_MD5 = "c58f30108f718f92721af3b95e74349a"


def read_idx(*files: Path) -> Splits:
    """MNIST's four files: training images and labels, then test images and labels."""
    x, y, test_x, test_y = map(_idx_array, files)
    return checked_examples(str(files[0]), x, y), checked_examples(str(files[2]), test_x, test_y)


def _idx_array(path: Path) -> Array:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # browsers unpack these files and keep the name
        content = gzip.decompress(content)
    if len(content) < 4 or not content.startswith(b"\0\0\x08"):
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_usps_text(train: Path, test: Path) -> Splits:
    """A line an image: the digit, then 256 values in [-1, 1]."""

    def read(path: Path) -> Examples:
        table = np.loadtxt(path, ndmin=2)
        return _usps(path, table[:, 1:], table[:, 0])

    return read(train), read(test)


def read_usps_libsvm(train: Path, test: Path) -> Splits:
    """`label index:value` lines, with the labels 1 to 10 for the digits 0 to 9."""
    from sklearn.datasets import load_svmlight_file

    def read(path: Path) -> Examples:
        with bz2.open(path) as file:
            x, y = load_svmlight_file(file, n_features=256, zero_based=False)
        return _usps(path, x.toarray(), y - 1)

    return read(train), read(test)


def _usps(path: Path, values: Array, digits: Array) -> Examples:
    images = ((values + 1) / 2).reshape(len(values), 1, 16, 16)
    return checked_examples(str(path), images, digits.astype(np.int64))


def read_npz_pair(train: Path, test: Path) -> Splits:
    return read_npz(train)[0], read_npz(test)[0]


def read_cifar10_archive(path: Path) -> Splits:
    with path.open("rb") as file:
        # The batches are pickles, which can run code: only the publisher's own bytes are opened.
        if hashlib.file_digest(file, "md5").hexdigest() != CIFAR10_MD5:
            raise ValueError(f"{path.name} does not have the publisher's checksum")
        file.seek(0)
        batches = {}
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                name = Path(member.name).name
                if "_batch" in name and (content := archive.extractfile(member)):
                    batch = pickle.load(content, encoding="latin1")
                    images, labels = batch["data"].reshape(-1, 3, 32, 32), np.array(batch["labels"])
                    batches[name] = checked_examples(str(path), images, labels)
    test = batches.pop("test_batch")
    return joined([batches[name] for name in sorted(batches)], str(path)), test
