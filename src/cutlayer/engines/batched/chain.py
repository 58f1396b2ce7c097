"""Models in which each layer feeds only the next, trained without autograd.

For small layers, autograd's own work takes as long as the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from cutlayer.engines.batched import stages
from cutlayer.engines.batched.program import Backward, Slopes
from cutlayer.engines.batched.stages import Stage
from cutlayer.engines.batched.tape import Tape
from cutlayer.models import Part
from cutlayer.models.graph import argument, arguments, operation

_WINDOW = {"stride": None, "padding": 0, "dilation": 1}


@dataclass(frozen=True)
class Chain:
    stages: Sequence[Stage]
    first_layer: int  # nothing before it has weights

    def forward(
        self, tape: Tape, inputs: Sequence[Any], awaiting: Sequence[bool] = ()
    ) -> tuple[Sequence[Any], Backward]:
        (x,), steps_back, returns = inputs, [], any(awaiting)
        for index, stage in enumerate(self.stages):
            x, step_back = stage(tape, x, index == self.first_layer and not returns)
            if returns or index >= self.first_layer:
                steps_back.append(step_back)

        def backward(slopes: Slopes) -> Slopes:
            slope = slopes[0] if slopes else None
            while steps_back and slope is not None:
                slope = steps_back.pop()(slope)  # popping frees what that stage kept
            return [slope] if returns else []

        return (x,), backward


def as_chain(part: Part) -> Chain | None:
    """None unless every operation has a stage."""
    graph = part.code.graph
    _, _, current, *others = graph.find_nodes(op="placeholder")
    if others or part.buffers or not current.meta["shape"]:
        return None
    found: list[Stage] = []
    for node in graph.nodes:
        if node.op == "output":
            return _assembled(found) if node.args[0] == (current,) else None
        name = operation(node).rstrip("_")
        if node.op == "placeholder" or "weight" in node.meta or name in ("mask", "size", "getattr"):
            continue
        if name in ("getitem", "sym_size") and not node.meta["has_tensors"]:
            continue
        stage = _stage(node, name) if node.args and node.args[0] is current else None
        if stage is None:
            return None
        found.append(stage)
        current = node
    return None


def _stage(node: fx.Node, name: str) -> Stage | None:
    x, shape = node.all_input_nodes[0].meta["shape"], node.meta["shape"]
    if not shape or shape[0] != x[0]:
        return None
    if name == "relu":
        return stages.relu
    if name in ("flatten", "view", "reshape", "contiguous"):
        return stages.Reshape(shape[1:])
    if name == "mul" and isinstance(mask := node.args[1], fx.Node) and operation(mask) == "mask":
        return stages.Dropout(*arguments(mask, 2, path=None, drop=None, axes=None))
    if name == "max_pool2d" and len(x) == 4:
        kernel, stride, *rest = arguments(node, 1, kernel_size=None, **_WINDOW, ceil_mode=False)
        return stages.MaxPool((*map(_pair, (kernel, stride or kernel, *rest[:2])), rest[2]))
    if (name, len(x)) not in (("linear", 2), ("conv2d", 4)):
        return None
    own = [item for item in arguments(node, 1, weight=None, bias=None) if item is not None]
    if not all("weight" in item.meta and len(item.users) == 1 for item in own):
        return None
    weight, bias, *_ = *(item.meta["weight"] for item in own), None
    if name == "linear":
        return stages.Linear(str(weight), bias)
    stride, padding, dilation = arguments(node, 3, **_WINDOW)
    if isinstance(padding, str):
        return None
    geometry = tuple(map(_pair, (stride or 1, padding, dilation)))
    return stages.Convolution(str(weight), bias, geometry, argument(node, 6, "groups", 1))


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value)


def _assembled(found: list[Stage]) -> Chain:
    for index in range(len(found) - 1):
        # The two commute, and after pooling there are fewer values.
        if found[index] is stages.relu and isinstance(found[index + 1], stages.MaxPool):
            found[index : index + 2] = found[index + 1], stages.relu
    chain: list[Stage] = []
    folded = False
    for stage in found:
        wants_folded = isinstance(stage, stages.Convolution | stages.MaxPool)
        if stage is not stages.relu and wants_folded != folded:
            chain.append(stages.fold if wants_folded else stages.unfold)
            folded = wants_folded
        chain.append(stage)
    chain += [stages.unfold] * folded
    learns = [isinstance(stage, stages.Linear | stages.Convolution) for stage in chain]
    return Chain(chain, [*learns, True].index(True))
