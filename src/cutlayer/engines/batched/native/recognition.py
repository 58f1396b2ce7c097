"""Whether a model's graph is a chain of the layers that have compiled code."""

from dataclasses import replace

from torch import fx

from cutlayer.engines.batched.layers import per_axis
from cutlayer.engines.batched.native.layout import Layer
from cutlayer.models import Part
from cutlayer.models.graph import arguments, operation

_RESHAPES = ("flatten", "view", "reshape", "contiguous")
_HALVING = ((2, 2), (2, 2), (0, 0), (1, 1))


def layers_of(part: Part) -> list[Layer] | None:
    """Any pooled convolutions, then at least one dense layer, each with or without a ReLU."""
    graph = part.code.graph
    *_, current = graph.find_nodes(op="placeholder")
    layers: list[Layer] = []
    unpooled = False
    for node in graph.nodes:
        if node.op == "output":
            break
        if node.op == "placeholder" or "weight" in node.meta or not node.meta["has_tensors"]:
            continue
        if not node.args or node.args[0] is not current or not node.meta["shape"]:
            return None
        name, before, after = operation(node).rstrip("_"), current.meta["shape"], node.meta["shape"]
        fixed = all(item is current or "weight" in item.meta for item in node.all_input_nodes)
        if name == "relu" and layers:  # it commutes with pooling
            layers[-1] = replace(layers[-1], rectified=True)
        elif name == "max_pool2d" and unpooled and fixed and _halves(node):
            unpooled = False
        elif not unpooled and fixed and (layer := _layer(node, name, before)):
            layers.append(layer)
            unpooled = bool(layer.image)
        elif name not in _RESHAPES or not _keeps_rows(before, after):
            return None
        current = node
    names = [name for layer in layers for name in (layer.weight, layer.bias) if name]
    each_once = sorted(names) == sorted(part.trainable) and not part.buffers
    ends_dense = each_once and not layers[-1].image
    return layers if ends_dense and graph.output_node().args[0] == (current,) else None


def _keeps_rows(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    return after == before or (len(after) == 2 and after[0] == before[0])


def _halves(pool: fx.Node) -> bool:
    options = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
    size, stride, padding, dilation, rounds_up = arguments(pool, 1, **options)
    return (
        tuple(map(per_axis, (size, stride or size, padding, dilation))) == _HALVING
        and not rounds_up
    )


def _layer(node: fx.Node, name: str, x: tuple[int, ...]) -> Layer | None:
    if (name, len(x)) not in (("linear", 2), ("conv2d", 4)):
        return None
    weight, bias = arguments(node, 1, weight=None, bias=None)
    if any(item is not None and "weight" not in item.meta for item in (weight, bias)):
        return None
    layer = Layer(weight.meta["weight"], bias and bias.meta["weight"], weight.meta["shape"])
    if name == "linear":
        return layer if len(layer.shape) == 2 else None
    stride, padding, dilation, groups = arguments(
        node, 3, stride=1, padding=0, dilation=1, groups=1
    )
    if padding == "valid" or (padding == "same" and all(side % 2 for side in layer.shape[2:])):
        padding = [side // 2 * (padding == "same") for side in layer.shape[2:]]
    if padding == "same" or per_axis(dilation) != (1, 1) or groups != 1:
        return None
    return replace(layer, image=x[1:], stride=per_axis(stride), padding=per_axis(padding))
