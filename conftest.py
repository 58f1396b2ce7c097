"""Shared by the tests and the docstrings' examples."""

import os

# The tests already use every core, and idle OpenMP threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

_REAL_DATA = Path(os.environ.get("CUTLAYER_DATA", Path(__file__).parents[1] / "shared" / "data"))
_REAL_DATA = _REAL_DATA.absolute()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTLAYER_DATA", str(tmp_path / "fetched"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if "MPLCONFIGDIR" not in os.environ:  # or every process would list the fonts again
        monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path.parent / "matplotlib"))


@pytest.fixture
def real_data(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The folder that holds the sets named by the test's `needs` mark. No test downloads them."""
    for name in request.node.get_closest_marker("needs").args:
        if not (_REAL_DATA / name).is_dir():
            stop = pytest.fail if os.environ.get("CUTLAYER_REQUIRE_DATA") else pytest.skip
            stop(f"needs the {name} files: set CUTLAYER_DATA to a folder that has {name}/")
    monkeypatch.setenv("CUTLAYER_DATA", str(_REAL_DATA))
    return _REAL_DATA
