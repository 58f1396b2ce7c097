"""A convolution and the 2×2 max-pooling after it, as one layer.

Library kernels waste most of their registers on a few channels. They also store every output
before it is pooled, and multiply by the zeros that pooling leaves in three slopes of four.

An image is held as (height, width, channel), so that a line of a kernel is one run of memory.
"""

from typing import Any

import numpy as np

from cutlayer.engines.batched.native.layout import VECTOR_BYTES
from cutlayer.engines.batched.native.simd import (
    ONE,
    add_scaled,
    kernel,
    larger,
    load,
    spread,
    store,
)

_AT_ONCE = 4000  # the values of the images that a backward pass keeps in the nearest cache


@kernel
def _padded_size(layer: Any) -> tuple[int, int]:
    """The values in a line of a padded image, and in all of it."""
    line = (layer.width + 2 * layer.left) * layer.channels
    return line, line * (layer.height + 2 * layer.top)


@kernel
def _grid(counts: Any, steps: Any) -> Any:
    offsets, at = np.empty(counts[0] * counts[1] * counts[2], np.intp), 0
    for i in range(counts[0]):
        for j in range(counts[1]):
            for k in range(counts[2]):
                offsets[at] = i * steps[0] + j * steps[1] + k * steps[2]
                at += 1
    return offsets


@kernel
def _windows(layer: Any, rows: int) -> Any:
    """Where each pooling window begins in the padded images."""
    line, image = _padded_size(layer)
    steps = image, 2 * layer.down * line, 2 * layer.across * layer.channels
    return _grid((rows, layer.pooled_height, layer.pooled_width), steps)


@kernel
def _exchange(layer: Any, plain: Any, padded: Any, inwards: bool) -> None:
    """Copy images into their padding, or out of it."""
    (line, image), run = _padded_size(layer), layer.width * layer.channels
    for row in range(len(plain)):
        for y in range(layer.height):
            outer = padded[row * image + (y + layer.top) * line + layer.left * layer.channels :]
            inner = plain[row, y * run :]
            source, target = (inner, outer) if inwards else (outer, inner)
            for at in range(run):
                target[at] = source[at]


@kernel
def forward(layer: Any, weights: Any, x: Any, y: Any, padded: Any, chosen: Any) -> None:
    """A vector holds output channels. `chosen` gets the offset of each window's largest value."""
    _exchange(layer, x, padded, True)
    line, lanes, outputs = _padded_size(layer)[0], VECTOR_BYTES // x.itemsize, layer.outputs
    windows = _windows(layer, len(x))
    taps = _grid((1, layer.kernel_height, layer.kernel_width * layer.channels), (0, line, 1))
    right, below = layer.across * layer.channels, layer.down * line
    corners = np.empty(4, x.dtype)
    corners[0], corners[1], corners[2], corners[3] = 0, right, below, below + right
    tags, width = spread(corners, 0, (0, 1, 2, 3)), layer.line
    # The last channels go first, since their vector overhangs into the next window's place.
    for channel in range((outputs - 1) // lanes * lanes, -1, -lanes):
        for one in range(0, len(windows), 2):  # two windows give eight independent sums
            other = min(one + 1, len(windows) - 1)
            a, b = windows[one], windows[other]
            c, d = a + below, b + below
            places = (a, a + right, c, c + right, b, b + right, d, d + right)
            sums = load(weights, len(taps) * width + channel, (0, 0, 0, 0, 0, 0, 0, 0))
            for tap in range(len(taps)):
                (factor,) = load(weights, tap * width + channel, ONE)
                sums = add_scaled(sums, spread(padded, taps[tap], places), factor)
            for window, four in ((one, sums[:4]), (other, sums[4:])):
                upper = larger((four[0], tags[0]), (four[1], tags[1]))
                best, tag = larger(upper, larger((four[2], tags[2]), (four[3], tags[3])))
                store(y, window * outputs + channel, ONE, (best,))
                store(chosen, window * outputs + channel, ONE, (tag,))


@kernel
def propagate(layer: Any, weights: Any, slope: Any, before: Any, chosen: Any, scratch: Any) -> None:
    """The input's slope."""
    padded = scratch[: len(slope) * _padded_size(layer)[1] + VECTOR_BYTES]
    lined, run = _lined(layer, slope), layer.kernel_width * layer.channels
    for channel in range(layer.outputs):
        for y in range(layer.kernel_height):
            for x in range(run):
                lined[channel, y, x] = weights[y * run + x, channel]
    padded.fill(0)
    _sweep(layer, slope, chosen, padded, lined, True)
    _exchange(layer, before, padded, False)


@kernel
def accumulate(layer: Any, sink: Any, padded: Any, slope: Any, chosen: Any) -> None:
    """Add the weights' gradient to `sink`."""
    lined, run = _lined(layer, slope), layer.kernel_width * layer.channels
    of_bias = _sweep(layer, slope, chosen, padded, lined, False)
    for channel in range(layer.outputs):
        for y in range(layer.kernel_height):
            for x in range(run):
                sink[y * run + x, channel] += lined[channel, y, x]
        if layer.has_bias:
            sink[layer.inputs, channel] += of_bias[channel]


@kernel
def _lined(layer: Any, like: Any) -> Any:
    """Zeros for each output channel's kernel, in lines of whole vectors."""
    lanes = VECTOR_BYTES // like.itemsize
    run = -(-layer.kernel_width * layer.channels // lanes) * lanes
    return np.zeros((layer.outputs, layer.kernel_height, run), like.dtype)


@kernel
def _sweep(layer: Any, slope: Any, chosen: Any, images: Any, lined: Any, to_images: bool) -> Any:
    """For each slope that is not zero, add its multiple of the patch that was chosen to the
    kernel, or of the kernel to that patch. Returns the sum of each channel's slopes."""
    (line, image), lanes, run = _padded_size(layer), VECTOR_BYTES // slope.itemsize, lined.shape[2]
    windows, outputs = _windows(layer, len(slope)), layer.outputs
    at_once = max(1, _AT_ONCE // image) * layer.pooled_height * layer.pooled_width
    places, values = np.empty(at_once, np.intp), np.empty(at_once, slope.dtype)
    totals = np.zeros(outputs, slope.dtype)
    for start in range(0, len(windows), at_once):
        block = windows[start : start + at_once]
        first, last = start * outputs, (start + len(block)) * outputs
        slopes = slope.ravel()[first:last].reshape(-1, outputs)
        corners = chosen[first:last].reshape(-1, outputs)
        for window in range(len(block)):
            for channel in range(outputs):
                totals[channel] += slopes[window, channel]
        for channel in range(outputs):
            live = np.uintp(0)
            for window in range(len(block)):
                values[live] = value = slopes[window, channel]
                places[live] = block[window] + np.intp(corners[window, channel])
                live += np.uintp(value != 0)
            for y in range(0, layer.kernel_height, 5):
                in_image = _five_lines(y, layer.kernel_height, line)
                in_kernel = _five_lines(y, layer.kernel_height, run)
                for part in range(0, run, lanes):
                    own = load(lined[channel], part, in_kernel)
                    if to_images:
                        for item in range(live):
                            at, (factor,) = places[item] + part, spread(values, item, ONE)
                            patch = add_scaled(load(images, at, in_image), own, factor)
                            store(images, at, in_image, patch)
                    else:
                        for item in range(live):
                            at, (factor,) = places[item] + part, spread(values, item, ONE)
                            own = add_scaled(own, load(images, at, in_image), factor)
                        store(lined[channel], part, in_kernel, own)
    return totals


@kernel
def _five_lines(first: int, count: int, length: int) -> Any:
    """Their offsets. Past the end the last line repeats, and gets the same sum again."""
    at, last = first * length, (count - 1) * length
    second, third = min(at + length, last), min(at + 2 * length, last)
    return at, second, third, min(at + 3 * length, last), min(at + 4 * length, last)
