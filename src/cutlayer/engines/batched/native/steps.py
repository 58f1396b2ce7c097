"""Training steps, one after another: gather a batch, run the layers, score it, and go back."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from cutlayer.engines.batched.native import convolution, dense
from cutlayer.engines.batched.native.simd import kernel, prefetch

_LOG = logging.getLogger(__name__)


@kernel
def _matrix(flat: Any, start: int, lines: int, width: int) -> Any:
    return flat[start : start + lines * width].reshape(lines, width)


@kernel
def _width(layers: Any, index: int) -> int:
    """The length of a line of the batch that goes into this layer, or comes out of the last."""
    if index == 0:
        first = layers[0]
        return first.channels * first.height * first.width if first.channels else first.inputs
    layer = layers[index - 1]
    return (
        layer.outputs * layer.pooled_height * layer.pooled_width if layer.channels else layer.line
    )


@kernel
def _transpose(batch: Any, lines: int, scratch: Any) -> None:
    """Each row as a matrix of so many lines, in place."""
    width = batch.shape[1] // lines
    if lines > 1 and width > 1:
        for row in range(len(batch)):
            for at in range(batch.shape[1]):
                scratch[at] = batch[row, at]
            old, new = _matrix(scratch, 0, lines, width), batch[row].reshape(width, lines)
            for i in range(lines):
                for j in range(width):
                    new[j, i] = old[i, j]


@kernel
def _differ(batch: Any, other: Any) -> bool:
    differences = abs(len(batch) - len(other))
    for at in range(min(len(batch), len(other))):
        differences += batch[at] != other[at]
    return differences > 0


@kernel
def _gather(inputs: Any, batch: Any, unit: float, x: Any) -> None:
    for row in range(len(batch)):
        source, upcoming = inputs[batch[row]], inputs[batch[min(row + 3, len(batch) - 1)]]
        for at in range(0, len(source), 64 // inputs.itemsize):
            prefetch(upcoming, at)
        for at in range(len(source)):
            x[row, at] = x.dtype.type(source[at]) * unit


@kernel
def _forward(layers: Any, weights: Any, bases: Any, rows: int, room: Any, live: Any) -> None:
    values, padded, chosen, scratch = room
    for index in range(len(layers)):
        layer = layers[index]
        own = _matrix(weights, bases[index], layer.inputs + 1, layer.line)
        x = _matrix(values[index], 0, rows, _width(layers, index))
        y = _matrix(values[index + 1], 0, rows, _width(layers, index + 1))
        if layer.channels:
            convolution.forward(layer, own, x, y, padded[index], chosen[index])
            if not layers[index + 1].channels:
                _transpose(y, layer.pooled_height * layer.pooled_width, scratch[0])
        else:
            live[index, -1] = dense.forward(layer, own, x, y, live[index])
        if layer.rectified:
            flat, zero = y.ravel(), y.dtype.type(0)
            for at in range(len(flat)):
                flat[at] = zero if flat[at] < 0 else flat[at]


@kernel
def _backward(
    layers: Any, weights: Any, sink: Any, bases: Any, rows: int, kept: float, room: Any, live: Any
) -> None:
    """The slopes take turns in the first two lines of the scratch."""
    values, padded, chosen, scratch = room
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        own = _matrix(weights, bases[index], layer.inputs + 1, layer.line)
        into = _matrix(sink, bases[index], layer.inputs + 1, layer.line)
        x = _matrix(values[index], 0, rows, _width(layers, index))
        slope = _matrix(scratch[index % 2], 0, rows, _width(layers, index + 1))
        before = _matrix(scratch[1 - index % 2], 0, rows, x.shape[1])
        if layer.rectified:
            flat, y, zero = slope.ravel(), values[index + 1], slope.dtype.type(0)
            for at in range(len(flat)):
                flat[at] = zero if y[at] <= 0 else flat[at]
        if layer.channels and not layers[index + 1].channels:
            _transpose(slope, layer.outputs, scratch[2])
        if index and layer.channels:
            convolution.propagate(layer, own, slope, before, chosen[index], scratch[2])
        elif index:
            dense.propagate(layer, own, slope, before, scratch[2])
        if kept != 1:
            flat, factor = own.ravel(), own.dtype.type(kept)
            for at in range(len(flat)):
                flat[at] *= factor
        if layer.channels:
            convolution.accumulate(layer, into, padded[index], slope, chosen[index])
        else:
            dense.accumulate(layer, into, x, slope, live[index, : live[index, -1]])


@kernel
def _score(output: Any, slope: Any, label: int, numbers: Any, squared: bool, scale: float) -> float:
    """One row's loss. Its slope is written times `scale`. A label of -1 leaves it to `numbers`."""
    loss, count = 0.0, len(output)
    if squared:
        for at in range(count):
            error = output[at] - (numbers[at] if label < 0 else at == label)
            loss += error * error / 2
            slope[at] = error * scale
        return loss
    top = output[0]
    for at in range(count):
        top = max(top, output[at])
    for at in range(count):
        slope[at] = np.exp(output[at] - top)
        loss += slope[at]
    for at in range(count):
        slope[at] = (slope[at] / loss - (at == label)) * scale
    return float(np.log(loss) + top - output[label])


def _compiled(sources: str) -> Any:
    def take_steps(
        layers: Any, weights: Any, sink: Any, data: Any, schedule: Any, room: Any, squared: bool
    ) -> Any:
        """Returns each step's summed loss. See `trainer.Schedule`."""
        # Numba's cache watches only this file, but is also keyed by what a function closes over.
        assert len(sources)
        (inputs, unit, labels, numbers), (drawn, spans, all_bases, scales, kept) = data, schedule
        values, _, _, scratch = room
        last, unit = layers[-1], weights.dtype.type(unit)
        live = np.empty((len(layers), layers.inputs.max() + 2), np.intp)
        losses, batch = np.zeros(len(spans)), drawn[:0]
        for step in range(len(spans)):
            batch, before = drawn[spans[step, 0] : spans[step, 1]], batch
            if _differ(batch, before):  # twins mostly share theirs
                x = _matrix(values[0], 0, len(batch), inputs.shape[1])
                _gather(inputs, batch, unit, x)
                if layers[0].channels:
                    _transpose(x, layers[0].channels, scratch[0])
            _forward(layers, weights, all_bases[step], len(batch), room, live)

            output = _matrix(values[len(layers)], 0, len(batch), last.line)
            slope = _matrix(scratch[(len(layers) - 1) % 2], 0, len(batch), last.line)
            slope.fill(0)
            for row in range(len(batch)):
                label, wanted = (labels[batch[row]], 0) if len(labels) else (-1, batch[row])
                own, scale = output[row, : last.outputs], scales[step] / len(batch)
                losses[step] += _score(own, slope[row], label, numbers[wanted], squared, scale)
            _backward(layers, weights, sink, all_bases[step], len(batch), kept[step], room, live)
        return losses

    try:
        return numba.njit(take_steps, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # there is no folder that the cache could be written to
        return numba.njit(take_steps, nogil=True, error_model="numpy")


class _Notice(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] is take_steps:
            _LOG.info("Compiling the training steps for this CPU. Later runs reuse the result.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Notice())
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
take_steps = _compiled(hashlib.sha256(_SOURCES).hexdigest())
