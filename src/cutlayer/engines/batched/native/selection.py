"""When the compiled steps are used."""

from typing import TYPE_CHECKING

from cutlayer.engines.batched.native.recognition import layers_of
from cutlayer.engines.job import Job

if TYPE_CHECKING:
    from cutlayer.engines.batched.native.trainer import NativeTrainer

# Multiplications in a step's forward pass. Past the first, the library's kernels win by using
# every core, unless each core has a client of its own. Past the second, they win anyway.
MOST_ALONE, MOST_SIDE_BY_SIDE = 32_000_000, 500_000_000
_MOST_IN_A_LAYER = 500_000  # weights: the kernels count on them staying in the cache


def native_trainer(job: Job) -> "NativeTrainer | None":
    rows, layers = job.federation.rows, layers_of(job.network.trace.whole)
    if not layers or not rows.x.is_cpu or not rows.dtype.is_floating_point:
        return None
    if any(layer.size > _MOST_IN_A_LAYER for layer in layers):
        return None
    from cutlayer.engines.batched.native.trainer import NativeTrainer  # Numba is slow to import

    return NativeTrainer(job, layers)
