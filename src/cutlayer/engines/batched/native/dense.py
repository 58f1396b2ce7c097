"""A dense layer's two passes. A batch is a matrix with a line for each row, held flat."""

from typing import Any

import numpy as np

from cutlayer.engines.batched.native.layout import VECTOR_BYTES
from cutlayer.engines.batched.native.simd import add_scaled, kernel, load, spread, store

_LINES_AT_ONCE = 96  # of the weights, which then stay in the cache for the whole batch
_WORTH_SIFTING = 64  # with lines this long, it pays to skip the terms that are zero in all four


@kernel
def forward(layer: Any, weights: Any, x: Any, y: Any, live: Any) -> int:
    """Inputs that are zero in every row are skipped. Lists the rest in `live`, and counts them."""
    seen = np.zeros(layer.inputs, np.uint32)
    for row in range(len(x)):
        for column in range(layer.inputs):
            seen[column] |= np.uint32(x[row, column] != 0)
    count = 0
    for column in range(layer.inputs):
        live[count] = column
        count += seen[column]
    for row in range(len(x)):
        for column in range(layer.line):
            y[row, column] = weights[layer.inputs, column]
    for first in range(0, count, _LINES_AT_ONCE):
        some = live[first : min(first + _LINES_AT_ONCE, count)]
        _multiply_add(y, x.ravel(), x.shape[1], 1, weights, np.arange(len(x)), some)
    return count


@kernel
def propagate(layer: Any, weights: Any, slope: Any, before: Any, scratch: Any) -> None:
    """The input's slope. It is computed transposed, which spares transposing the weights."""
    pair = 2 * VECTOR_BYTES // slope.itemsize
    line = -(-len(slope) // pair) * pair
    both = scratch[: (layer.outputs + layer.inputs) * line].reshape(-1, line)
    given, found = both[: layer.outputs], both[layer.outputs :]
    both.fill(0)
    for row in range(len(slope)):
        for column in range(layer.outputs):
            given[column, row] = slope[row, column]
    inputs, outputs = np.arange(layer.inputs), np.arange(layer.outputs)
    _multiply_add(found, weights.ravel(), layer.line, 1, given, inputs, outputs)
    for row in range(len(slope)):
        for column in range(layer.inputs):
            before[row, column] = found[column, row]
        for column in range(layer.inputs, before.shape[1]):
            before[row, column] = 0


@kernel
def accumulate(layer: Any, sink: Any, x: Any, slope: Any, live: Any) -> None:
    """Add the weights' gradient to `sink`."""
    _multiply_add(sink, x.ravel(), 1, x.shape[1], slope, live, np.arange(len(x)))
    if layer.has_bias:
        total = np.zeros(layer.line, slope.dtype)
        for row in range(len(x)):
            for column in range(layer.line):
                total[column] += slope[row, column]
        for column in range(layer.line):
            sink[layer.inputs, column] += total[column]


@kernel
def _multiply_add(c: Any, a: Any, down: int, across: int, b: Any, lines: Any, terms: Any) -> None:
    """c[i] += a[i·down + k·across] · b[k], for each i in `lines` and k in `terms`."""
    width, lanes, last = c.shape[1], VECTOR_BYTES // c.itemsize, len(lines) - 1
    in_a, in_b, live = terms * across, terms * width, np.uintp(len(terms))
    for at in range(0, len(lines), 4):
        # Past the end the last line repeats, and gets the same sum again.
        i, j = lines[at], lines[min(at + 1, last)]
        m, n = lines[min(at + 2, last)], lines[min(at + 3, last)]
        of_a = i * down, j * down, m * down, n * down
        of_c = i * width, j * width, m * width, n * width
        if width >= _WORTH_SIFTING:
            live = np.uintp(0)
            for k in terms:
                in_a[live], in_b[live] = k * across, k * width
                size = a.dtype.type(0)
                for offset in of_a:
                    size += abs(a[np.uintp(offset + k * across)])
                live += np.uintp(size != 0)
        for column in range(0, width, 2 * lanes):
            left, right = load(c, column, of_c), load(c, column + lanes, of_c)
            for term in range(live):
                factors = spread(a, in_a[term], of_a)
                first, second = load(b, in_b[term] + column, (0, lanes))
                left, right = add_scaled(left, factors, first), add_scaled(right, factors, second)
            store(c, column, of_c, left)
            store(c, column + lanes, of_c, right)
