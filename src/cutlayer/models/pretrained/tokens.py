"""This module turns texts into rows of token ids, padded on the right with `PADDING`."""

import copy
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlayer.errors import InputError
from cutlayer.models.pretrained.folders import EXPORTED, loading_errors, model_folder, read_json
from cutlayer.sampling.draws import Indices

PADDING = -1  # no token's id, so a row says by itself where its text ends
_DEFAULT_TOKENS = 128
_MIN_COLUMNS = 2  # a traced graph may count on an axis being longer than 1


class Tokeniser:
    def __init__(self, name: str) -> None:
        folder = model_folder(name)
        with loading_errors(name):
            from transformers import AutoTokenizer

            self.wrapped: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            config = read_json(folder / "config.json")
        if len(self.wrapped) <= len(self.wrapped.all_special_ids):
            raise InputError(f"model.name: {name} has no tokeniser, so it cannot read text.")
        if self.wrapped.pad_token is None:
            self.wrapped.pad_token = self.wrapped.eos_token or self.wrapped.unk_token
        self.wrapped.padding_side = self.wrapped.truncation_side = "right"
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        self.limit = int(
            min(self.wrapped.model_max_length, positions or self.wrapped.model_max_length)
        )

    def checked_length(self, wanted: int | None) -> int:
        if wanted and wanted > self.limit:
            raise InputError(
                f"model.max_tokens is {wanted}, and this model reads at most {self.limit}."
            )
        return wanted or min(self.limit, _DEFAULT_TOKENS)

    def inputs(self, texts: Sequence[str], max_tokens: int) -> tuple[Indices, int]:
        """Return a classifier's token ids, and how many texts were truncated."""
        rows = self._encoded(texts, max_tokens + 1, special_tokens=True)
        long = [index for index, row in enumerate(rows) if len(row) > max_tokens]
        # These are encoded again, and not sliced, so that the closing token is kept.
        truncated = self._encoded([texts[i] for i in long], max_tokens)
        for index, row in zip(long, truncated, strict=True):
            rows[index] = row
        return _padded([row or [self.wrapped.pad_token_id] for row in rows]), len(long)

    def inputs_and_targets(
        self, texts: Sequence[str], max_tokens: int
    ) -> tuple[Indices, Indices, int]:
        """Return a language model's inputs and targets, and how many texts were truncated.

        The model predicts each token, and then the end of the text.
        """
        first, last = self._special_token("bos", "cls"), self._special_token("eos", "sep")
        whole = [first + row + last for row in self._encoded(texts, max_tokens + 2, False)]
        if short := [text for text, row in zip(texts, whole, strict=True) if len(row) < 2]:
            raise InputError(f"The text {short[0]!r} leaves this model no token to predict.")
        rows = [row[: max_tokens + 1] for row in whole]
        x, y = _padded([row[:-1] for row in rows]), _padded([row[1:] for row in rows])
        return x, y, sum(len(row) > max_tokens + 1 for row in whole)

    def save_alone(self, path: Path, max_tokens: int) -> None:
        """Write a file from which the tokenizers package alone gives a classifier's ids."""
        if (alone := copy.deepcopy(getattr(self.wrapped, "backend_tokenizer", None))) is not None:
            alone.no_padding()
            alone.enable_truncation(max_tokens)
            texts = ["Ça va? It's 9:30,  OK.", "A b " * max_tokens]
            if [one.ids for one in alone.encode_batch(texts)] == self._encoded(texts, max_tokens):
                alone.save(str(path))
                return
        raise InputError("This model's tokeniser does not work without transformers.")

    def _special_token(self, *names: str) -> list[int]:
        """Return a list with the first of these special tokens that it has, if it has any."""
        ids = (getattr(self.wrapped, f"{name}_token_id") for name in names)
        return [token for token in ids if token is not None][:1]

    def _encoded(
        self, texts: Sequence[str], limit: int, special_tokens: bool = True
    ) -> list[list[int]]:
        options = {"truncation": True, "max_length": limit, "add_special_tokens": special_tokens}
        return self.wrapped(list(texts), **options)["input_ids"] if len(texts) else []


def text_inputs(run: str | PathLike[str], texts: Sequence[str]) -> Tensor:
    """Return what a finished run's classifier, `Result(run).model()`, takes for these texts."""
    tokeniser = Tokeniser(str(Path(run).absolute() / EXPORTED))
    return torch.from_numpy(tokeniser.inputs(texts, tokeniser.limit)[0])


def trimmed(ids: Tensor) -> Tensor:
    """Drop the columns that hold only padding."""
    longest = int((ids != PADDING).any(dim=0).sum())
    return ids[:, : max(longest, _MIN_COLUMNS)].contiguous()


def _padded(rows: Sequence[Sequence[int]]) -> Indices:
    ids = np.full((len(rows), max([_MIN_COLUMNS, *map(len, rows)])), PADDING, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return ids
