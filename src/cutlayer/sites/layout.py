"""What the coordinator and a site must find alike in the model that each builds."""

import hashlib

from cutlayer.engines import Job
from cutlayer.errors import InputError


def require_rows_stay(job: Job) -> None:
    if job.split and job.split.sends_input:
        raise InputError(
            f"model.cut: with the cut after {job.split.cut!r}, rows would reach the coordinator "
            "without passing through any layer. Cut later."
        )


def layout_of(job: Job) -> str:
    tensors = job.network.state_dict(job.network.start())
    described = [(name, *tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
    held = job.client_part.trainable, job.client_part.buffers
    return hashlib.sha256(repr((described, held)).encode()).hexdigest()
