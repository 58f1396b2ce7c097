"""This module turns losses and scores into terms of a sum, and lays a term out as one vector."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cutlayer.models import Weights
from cutlayer.privacy.fixed_point import WHOLE, WIDEST
from cutlayer.sites.secure.primitives import Ring
from cutlayer.training.checkpoint import digest_of

LOSS, VECTOR = "the training loss", "term"
ALONE = "the models that the sites trained alone"  # a sum's subject


def flattened(term: Mapping[str, Tensor]) -> Ring:
    parts = [term[name].cpu().flatten() for name in sorted(term)]
    return torch.cat([torch.zeros(0, dtype=torch.int64), *parts]).numpy()


def unflattened(vector: Ring, like: Mapping[str, Tensor]) -> Weights:
    names = sorted(like)
    parts = torch.from_numpy(vector).split([like[name].numel() for name in names]) if names else ()
    return {
        n: own.view(like[n].shape).to(like[n].device) for n, own in zip(names, parts, strict=True)
    }


def loss_term(mean: float, rows: int, terms: int) -> Weights:
    """Return the total loss of so many rows, beside their number."""
    return {
        LOSS: WIDEST.encode(LOSS, torch.tensor([mean * rows, rows], dtype=torch.float64), terms)
    }


def scores_term(statistics: Mapping[str, Tensor], rows: int, terms: int) -> Weights:
    """Weigh a site's statistics. Floats are means over its rows, and whole numbers are counts."""
    return {
        name: WIDEST.encode(name, own.double() * rows, terms)
        if own.is_floating_point()
        else WHOLE.encode(name, own, terms)
        for name, own in statistics.items()
    }


def pooled_statistics(total: Weights, rows: int) -> Weights:
    """Return the statistics that one site with all of these rows would have sent."""
    return {
        name: WIDEST.decode(own) / rows if len(own) == WIDEST.limbs else own[0]
        for name, own in total.items()
    }


def model_subject(model: Weights) -> str:
    """Name a model by its hash, since one model may be scored in several rounds."""
    names = sorted(model)
    return f"model {digest_of(names, (model[name] for name in names))[:32]}"
