"""A pretrained model's own folders, inside the run's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cutlayer.models import Weights, first_twin, pretrained
from cutlayer.training.folder import RunFolder
from cutlayer.training.setup import Setup


def write_exports(setup: Setup, output: Weights, folder: RunFolder) -> None:
    settings, job = setup.experiment.model, setup.job
    if not pretrained.is_pretrained(settings.name):
        return
    weights = first_twin(output)
    with _replacing(folder.exported) as draft:
        pretrained.export(job.network, weights, settings, job.federation.classes, draft)
    if settings.lora:
        with _replacing(folder.adapter) as draft:
            pretrained.export_adapter(job.network, weights, settings, draft)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """The folder is either whole or absent."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    for file in draft.iterdir():  # safetensors leaves them readable by their owner alone
        file.chmod(draft.stat().st_mode & 0o666)
    shutil.rmtree(path, ignore_errors=True)
    draft.rename(path)
