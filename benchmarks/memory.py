"""The memory of a command as a user runs it."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.workloads import Workload, settings_of

COMMAND = (sys.executable, "-m", "cutlayer")


def peaks(workload: Workload, *arguments: str) -> tuple[int, int]:
    """Resident bytes, sampled from outside: the most by round 100, and the most in all."""
    with tempfile.TemporaryDirectory() as folder:
        file, metrics = Path(folder, "empty.toml"), Path(folder, "run", "metrics.jsonl")
        file.touch()
        changes = [f"data.source={workload.source}"]
        for section, values in settings_of(workload).items():
            changes += [
                f"{section}.{k}={json.dumps(v)}" for k, v in values.items() if v is not None
            ]
        command = [*COMMAND, *arguments, str(file), "--no-report", f"--out={metrics.parent}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        early, peak = 0, 0
        with psutil.Popen([*command, *(f"--set={change}" for change in changes)], **quiet) as run:
            while run.poll() is None:
                peak = max(peak, run.memory_info().rss)
                if not early and metrics.exists() and metrics.read_bytes().count(b"\n") >= 100:
                    early = peak
                time.sleep(0.02)
        if run.returncode:
            raise SystemExit(f"Error: {workload.name} ended with status {run.returncode}.")
    return early, peak
