"""Bringing a model and the data together, or saying why they do not fit."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cutlayer.data import Federation, Rows
from cutlayer.engines.losses import are_tokens
from cutlayer.errors import InputError, describe
from cutlayer.experiment import Experiment, ModelSettings
from cutlayer.models import (
    Network,
    check_fit,
    copy_module,
    load_weights,
    pretrained,
    study,
    with_model_defaults,
)
from cutlayer.training.inputs import Inputs
from cutlayer.training.texts import TokenRows


def fit(
    experiment: Experiment, federation: Federation, inputs: Inputs
) -> tuple[ModelSettings, Network, Federation]:
    """Under the first reading of the rows that the model accepts."""
    refusals: list[str] = []
    for reading in federation.readings():
        settings = with_model_defaults(experiment.model, reading.rows.shape)
        example = _example(reading.rows)
        try:
            module = inputs.module(settings, reading, experiment.seed)
            module.to(example.device, getattr(torch, experiment.train.dtype))
            check_fit(module.eval(), example)
        except InputError as refusal:
            refusals += refusal.faults
            continue
        if weights := inputs.located(settings).weights:
            load_weights(module, Path(weights))
        network = study(module, example, ragged=isinstance(reading.rows, TokenRows))
        if pretrained.is_pretrained(settings.name):
            network = replace(network, blocks=pretrained.blocks_of(module))
        if experiment.train.batch_size == 1:
            _check_single_rows(network)
        return settings, network, _match_outputs(network, reading)
    raise InputError(" Read another way: ".join(dict.fromkeys(refusals)))


def _example(rows: Rows) -> Tensor:
    """Three rows. Of token ids they hold the extremes, which an embedding must cover."""
    indices = np.arange(3) % len(rows)
    if rows.dtype == torch.int64 and rows.in_memory:
        row_size = rows.x[0].numel()
        indices[1:] = int(rows.x.argmin()) // row_size, int(rows.x.argmax()) // row_size
    if isinstance(rows, TokenRows):  # the longest text decides the memory
        indices[0] = int((rows.x != pretrained.PADDING).sum(dim=1).argmax())
    return rows.take(indices)[0]


def _check_single_rows(network: Network) -> None:
    try:
        copy_module(network.module, share_parameters=True)(network.example[:1].clone())
    except Exception as error:
        raise InputError(
            f"train.batch_size: this model cannot train on one row at a time ({describe(error)}). "
            "Batch norm needs at least 2."
        ) from error


def _match_outputs(network: Network, federation: Federation) -> Federation:
    shape, classes = network.output_shape, federation.classes
    outputs = math.prod(shape)
    if are_tokens(federation.rows.y):
        return federation
    if not classes:
        if outputs == federation.outputs:
            return federation
        raise InputError(
            f"The model gives {outputs} outputs a row, but the targets have {federation.outputs}."
        )
    if outputs != max(shape, default=1):
        raise InputError(
            f"The model must give one output for each class, and gives the shape {shape} a row."
        )
    if outputs == len(classes):
        return federation
    if all(isinstance(label, int) and 0 <= label < outputs for label in classes):
        return federation.indexed_by_label(outputs)
    shown = classes if len(classes) <= 12 else [*classes[:3], "...", *classes[-3:]]
    raise InputError(
        f"The labels do not fit the model: it gives {outputs} outputs a row, and the data has "
        f"{len(classes)} classes ({', '.join(map(str, shown))}). It needs one for each."
    )
