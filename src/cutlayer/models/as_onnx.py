"""This module writes a module as ONNX, and checks the file against it under onnxruntime."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cutlayer.errors import InputError, describe
from cutlayer.models.capture import silenced

INPUT, OPSET = "inputs", 18
TOLERANCE = 1e-5  # for numbers above 1, as a share of the largest


def write_onnx(
    module: nn.Module, example: Tensor, names: Sequence[str], axes: Mapping[int, str], path: Path
) -> None:
    """Export a module that returns a tuple. The input's `axes` may have any length."""
    try:
        with silenced():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT],
                output_names=list(names),
                opset_version=OPSET,
                dynamic_shapes=(dict(axes),),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = describe(error.__cause__ or error)
        raise InputError(f"PyTorch cannot write this model as ONNX ({cause:.300})") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # which name this machine's files
    program.save(path)


def largest_difference(path: Path, trials: Sequence[tuple[Tensor, Mapping[str, Tensor]]]) -> float:
    """Run the file on each trial's inputs, and refuse it unless it gives that trial's outputs."""
    import onnxruntime

    options, largest = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = [session.run(list(wanted), {INPUT: x.numpy()}) for x, wanted in trials]
    except Exception as error:
        raise InputError(f"onnxruntime cannot run this model ({describe(error):.300})") from error
    for (x, wanted), found in zip(trials, results, strict=True):
        for (name, tensor), array in zip(wanted.items(), found, strict=True):
            truth = tensor.double().numpy()
            gap = abs(array - truth).max() if array.shape == truth.shape else np.inf
            gap /= max(1, abs(truth).max())
            if not gap <= TOLERANCE:
                raise InputError(
                    f"As ONNX the model's {name} differ from PyTorch's by {gap:.2g} on a batch of "
                    f"{len(x)}, and the limit is {TOLERANCE:g}. A model that draws random numbers "
                    "or keeps state in evaluation cannot be exported."
                )
            largest = max(largest, float(gap))
    return largest
