"""Programs that see no network but loopback. Ray would otherwise query cloud metadata addresses."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.peers import NO_TELEMETRY, PeerError, isolation

ROOT = Path(__file__).parents[1]


def run_isolated(module, *arguments, timeout=600):
    """Whatever it starts ends with it."""
    try:
        prefix = isolation()
    except PeerError as reason:
        pytest.skip(f"no network namespace can be made here: {reason}")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | NO_TELEMETRY | {"PYTHONPATH": paths, "FLWR_HOME": str(Path.cwd())}
    command = [*prefix, sys.executable, "-m", module, *map(str, arguments)]
    # Its own, or Ray would join another test's cluster. It holds sockets, so it must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env["RAY_TMPDIR"] = scratch
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def require_isolation():
    """For the program itself, before it imports Ray."""
    import psutil

    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
