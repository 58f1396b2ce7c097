"""Hooks that make a transformers model map one tensor to its logits, under its own names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutlayer.errors import InputError
from cutlayer.models.pretrained.folders import read_json
from cutlayer.models.pretrained.tokens import PADDING
from cutlayer.models.zoo import Shape

PROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class TextFeed:
    pad_token: int

    def __call__(self, x: Tensor) -> dict[str, Any]:
        real = x != PADDING
        return {"input_ids": x.where(real, self.pad_token), "attention_mask": real}


@dataclass(frozen=True)
class ImageFeed:
    """Pixels in [0, 1] become what the model was trained on."""

    size: Shape
    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, folder: Path, config: Any, shape: Shape) -> Self:
        channels = getattr(config, "num_channels", 3)
        if shape[0] not in (1, channels):
            raise InputError(
                f"model.name: the model takes {channels} channels, and the images have {shape[0]}."
            )
        size = getattr(config, "image_size", None) or shape[1:]  # most convolutions take any
        stored = read_json(folder / PROCESSOR_FILE)
        stored = stored if stored.get("do_normalize", True) else {}
        mean, deviation = (
            torch.tensor(stored.get(key, default), dtype=torch.float64).expand(channels).tolist()
            for key, default in (("image_mean", 0), ("image_std", 1))
        )
        return cls((size, size) if isinstance(size, int) else tuple(size), mean, deviation)

    def __call__(self, x: Tensor) -> dict[str, Any]:
        if x.shape[2:] != self.size:
            x = functional.interpolate(x, self.size, mode="bilinear", antialias=True)
        scales = enumerate(zip(self.mean, self.deviation, strict=True))
        channels = [(x[:, at % x.shape[1]] - mean) / deviation for at, (mean, deviation) in scales]
        return {"pixel_values": torch.stack(channels, dim=1)}

    def as_processor(self) -> dict[str, Any]:
        """The same steps, as transformers stores them."""
        return {
            "image_processor_type": "ViTImageProcessor",
            "size": dict(zip(("height", "width"), self.size, strict=True)),
            "image_mean": self.mean,
            "image_std": self.deviation,
        }


def attach(model: nn.Module, feed: TextFeed | ImageFeed) -> None:
    vars(model)["feed"] = feed
    model.register_forward_pre_hook(_fed, with_kwargs=True)
    model.register_forward_hook(_logits)


def _fed(model: Any, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
    return (), model.feed(*args, **kwargs)


def _logits(model: nn.Module, args: Any, output: Any) -> Any:
    return output.logits
