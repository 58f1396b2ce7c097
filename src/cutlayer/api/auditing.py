"""`audit`."""

import shutil
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Unpack

from cutlayer.api.folders import output_folder
from cutlayer.api.options import Options, RunOptions
from cutlayer.api.result import Result
from cutlayer.api.running import Experiment, run_extended
from cutlayer.audit import Audit
from cutlayer.errors import InputError
from cutlayer.training import RunFolder


def audit_privacy(experiment: Experiment = None, **options: Unpack[RunOptions]) -> Result:
    """Train as `run` does, then try to rebuild private rows from what the clients send.

    `experiment` may also be a trained run's folder. That is left as it is, and the audit goes on
    from a copy, since its report shows private rows. The summary gains `attacks`.

    >>> settings = {"data.source": "digits", "train.rounds": 1, "audit.attacks": ["analytic"]}
    >>> settings |= {"audit.local_steps": 1, "audit.batch_size": 1}
    >>> (attack,) = audit_privacy(settings, report=False, progress=False).summary["attacks"]
    >>> attack["max_error"] < 1e-4
    True
    """
    given = Options(**options)
    if not (isinstance(experiment, str | PathLike) and Path(experiment).expanduser().is_dir()):
        return run_extended(Audit(), experiment, given)
    run = RunFolder(Path(experiment).expanduser())
    if not (run.checkpoint.exists() and run.metrics.exists()):
        raise InputError(f"{run.path} holds no trained run. Of a sweep, name one cell.")
    with output_folder(given.out, "audit") as folder:
        copy = RunFolder(folder)
        copy.require_usable(given.resume)
        files = {} if copy.checkpoint.exists() else {run.checkpoint, run.metrics}
        folder.mkdir(parents=True, exist_ok=True)
        copies = [Path(shutil.copy(file, folder)) for file in sorted(files)]
        try:
            return run_extended(Audit(), run.experiment, replace(given, out=folder, resume=True))
        except InputError:
            for file in copies:
                file.unlink()
            raise
