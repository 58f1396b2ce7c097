"""Cutting a model's graph after a submodule, into halves that run apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from torch import fx

from cutlayer.errors import InputError
from cutlayer.models.graph import Part, operation
from cutlayer.models.network import Network

WHOLE = ""  # the cut after the model itself: the server holds only the loss


@dataclass(frozen=True)
class Split:
    """`back(weights, noise, *front(weights, noise, x))` is the whole model."""

    cut: str
    front: Part
    back: Part
    sends_input: bool  # a skip connection carries the raw rows across the cut


@dataclass(frozen=True)
class _Division:
    front: list[fx.Node]
    back: list[fx.Node]
    crossing: list[fx.Node]
    front_weights: set[str]
    shared_weights: list[str]
    sends_input: bool


def cut_points(network: Network) -> list[str]:
    """The submodules that the model can be cut after, in the order in which they finish."""
    return [path for path in _divisions(network) if path != WHOLE]


def split(network: Network, cut: str | None = None) -> Split:
    ends = _ends(network)
    if cut is None:
        cut = _default_cut(network)
    if cut not in ends:
        raise _refusal(network, cut, _why_missing(network, cut))
    division = _divide(network, ends[cut])
    if division.shared_weights:
        raise _refusal(
            network,
            cut,
            f"both halves would train {', '.join(division.shared_weights[:4])}. Freeze it with "
            "requires_grad_(False), untie it, or cut where all its uses are on one side",
        )
    whole = network.trace.whole
    *_, x = whole.code.graph.find_nodes(op="placeholder")
    results = whole.code.graph.output_node().all_input_nodes
    server_weights = {*whole.trainable, *whole.buffers} - division.front_weights
    return Split(
        cut,
        _extract(whole, [x], division.front, division.crossing, division.front_weights),
        _extract(whole, division.crossing, division.back, results, server_weights),
        division.sends_input,
    )


def _ends(network: Network) -> dict[str, fx.Node]:
    """The last node of each module. A list of modules, never itself called, ends with its last."""
    nodes = network.trace.whole.code.graph.nodes
    called = {path for node in nodes for path in node.meta.get("ends", ())}
    ends: dict[str, fx.Node] = {}
    for node in nodes:
        for path in node.meta.get("ends", ()):
            ends[path] = node
            while (path := path.rpartition(".")[0]) and path not in called:
                ends.pop(path, None)
                ends[path] = node
    return ends


def _is_stored(node: fx.Node) -> bool:
    return node.op == "get_attr" or "weight" in node.meta


def _divide(network: Network, end: fx.Node) -> _Division:
    graph = network.trace.whole.code.graph
    *_, x = graph.find_nodes(op="placeholder")
    front, back = {x: None}, list[fx.Node]()
    # What no layer has touched still gives the rows away.
    raw = {x}
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or _is_stored(node):
            continue
        inputs = node.all_input_nodes
        # Sizes and the items of a tuple are read on the client, so that only they need cross.
        only_reads = not node.meta["has_tensors"] or (
            operation(node) == "getitem" and inputs[0].meta["shape"] is None
        )
        if node <= end or (only_reads and inputs and all(item in front for item in inputs)):
            front[node] = None
            if raw.intersection(inputs) and node.meta["has_tensors"] and not _is_layer(node):
                raw.add(node)
        else:
            back.append(node)
    crossing = [node for node in front if any(user not in front for user in node.users)]
    in_front, in_back = _weights_used(front), _weights_used(back)
    return _Division(
        front=list(front)[1:],
        back=back,
        crossing=crossing,
        front_weights=in_front,
        shared_weights=sorted(in_front & in_back),
        sends_input=not raw.isdisjoint(crossing),
    )


def _weights_used(nodes: Iterable[fx.Node]) -> set[str]:
    inputs = (item for node in nodes for item in node.all_input_nodes)
    return {item.meta["weight"] for item in inputs if "weight" in item.meta}


def _is_layer(node: fx.Node) -> bool:
    """Whether it applies a matrix or a kernel, rather than a scale or a shift."""
    return any(
        item.meta.get("is_parameter") and len(item.meta["shape"]) > 1
        for item in node.all_input_nodes
    )


def _divisions(network: Network) -> dict[str, _Division]:
    divisions = {path: _divide(network, end) for path, end in _ends(network).items()}
    return {path: division for path, division in divisions.items() if not division.shared_weights}


def _default_cut(network: Network) -> str:
    """Just before the second layer, or else the earliest place where only activations cross."""
    divisions = _divisions(network)
    if set(divisions) == {WHOLE} and WHOLE in network.trace.sealed:
        raise _refusal(network, None, _why_sealed(network, WHOLE))
    if len(divisions) > 1:
        del divisions[WHOLE]

    def drawbacks(path: str) -> tuple[int, ...]:
        division = divisions[path]
        layers = sum(map(_is_layer, division.front))
        tensors = sum(node.meta["has_tensors"] for node in division.crossing)
        # Dropout and flattening send no less than the layer before them.
        ends_idly = not division.front or operation(division.front[-1]) in ("mul", "flatten")
        return not layers, division.sends_input, tensors > 1, layers, ends_idly

    return min(reversed(divisions), key=drawbacks)


def _why_missing(network: Network, cut: str) -> str:
    names = [name for name, _ in network.module.named_modules()]
    if cut not in names:
        nearest = get_close_matches(cut, names, n=1)
        return "it has no such submodule" + (f" (the nearest is {nearest[0]!r})" if nearest else "")
    for path in network.trace.sealed:
        if path == WHOLE or cut.startswith(f"{path}."):
            return _why_sealed(network, path)
    return "its forward pass computes nothing in that submodule"


def _why_sealed(network: Network, path: str) -> str:
    return (
        f"the forward pass of {repr(path) if path else 'the model itself'} cannot be traced "
        f"({network.trace.sealed[path]}). Move the code that causes this to a small submodule, "
        "which will then run whole"
    )


def _refusal(network: Network, cut: str | None, reason: str) -> InputError:
    working = cut_points(network)
    options = (
        f"These cuts work: {', '.join(working)}."
        if working
        else 'No cut works, but method.name = "fedavg" needs none.'
    )
    place = "" if cut is None else f" after {cut!r}"
    return InputError(f"model.cut: the model cannot be cut{place}: {reason}. {options}")


def _extract(
    whole: Part,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    owned: set[str],
) -> Part:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    weights, noise, _ = whole.code.graph.find_nodes(op="placeholder")
    for node in (weights, noise, *inputs):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {key: node.meta[key] for key in ("shape", "has_tensors")}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(tuple(map(copy, outputs)))
    return Part(
        fx.GraphModule(whole.code, graph),
        tuple(name for name in whole.trainable if name in owned),
        tuple(name for name in whole.buffers if name in owned),
    )
