"""A Python file that the settings name, as in "models.py:build"."""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from cutlayer.errors import InputError, describe


def file_in(name: str | None) -> Path | None:
    """None unless the name has that form.

    >>> file_in("nets/mine.py:build").name, file_in("hf:distilgpt2")
    ('mine.py', None)
    """
    file = (name or "").rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


@contextmanager
def imported(file: Path, key: str) -> Iterator[ModuleType]:
    """Within this it can import the files beside it, and its errors name `key` and its line."""
    code = ModuleType(f"_cutlayer_{key.partition('.')[0]}_{file.stem}")
    code.__file__ = str(file)
    sys.modules[code.__name__] = code
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(code))
        yield code
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{key}: {file} failed{line_in(file, error)}: {describe(error)}"
        ) from error
    finally:
        sys.path.remove(str(file.parent))


def line_in(file: Path, error: BaseException) -> str:
    """Words for the file's last line that the error passed through, if it passed through any."""
    frames = traceback.extract_tb(error.__traceback__)
    return "".join([f" at line {f.lineno}" for f in frames if f.filename == str(file)][-1:])


def hash_of(file: Path) -> str:
    """The same under either line ending."""
    try:
        return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
