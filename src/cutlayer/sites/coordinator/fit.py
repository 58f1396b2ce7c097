"""This module finds the sites whose rows do not fit the others', and says why.

A reason goes on from the site's name, and names no other site.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import polars as pl

from cutlayer.data.tables.cells import categories
from cutlayer.data.tables.encoding import ColumnKind, Encoding
from cutlayer.sites.transport.messages import Offer

_Value = TypeVar("_Value", bound=Hashable)


def misfits(offers: Mapping[str, Offer]) -> dict[str, str]:
    """Hold each site to what most sites have. Among equally many, the most rows decide."""
    found: dict[str, str] = {}

    def usual(values: Mapping[str, _Value]) -> _Value:
        counts = Counter(values.values())
        return values[max(values, key=lambda name: (counts[values[name]], sum(offers[name].train)))]

    def fitting() -> dict[str, Offer]:
        return {name: offer for name, offer in offers.items() if name not in found}

    wanted = usual({name: _properties(offer) for name, offer in offers.items()})
    for name, offer in offers.items():
        if reason := next(_differences(offer, wanted), None):
            found[name] = reason
    kinds = {name: _kinds(offer) for name, offer in fitting().items()}
    for column in dict.fromkeys(column for own in kinds.values() for column in own):
        having = {n: own[column] for n, own in kinds.items() if column in own and n not in found}
        if not having:
            continue
        kind = usual(having)
        for name in [name for name in having if having[name] != kind]:
            found[name] = _of_another_kind(column, having[name], kind)
    if labels := {
        name: frozenset(keys(own, own.classes)) for name, own in fitting().items() if own.form
    }:
        common = usual(labels)
        if list(labels.values()).count(common) > len(labels) / 2 and len(common) > 1:
            for name in [name for name, own in labels.items() if len(own) > 1 and not own & common]:
                found[name] = _of_other_classes(offers[name].classes, sorted(common))
    return found


def misfit(offer: Offer, usual: Offer, classes: list[Any], encoding: Encoding | None) -> str | None:
    """Say why a site does not fit a run whose classes and encoding are settled, if it does not."""
    faults = list(_differences(offer, _properties(usual)))
    if not faults and (odd := sorted({*keys(offer, offer.classes)} - {*keys(usual, classes)})):
        faults.append(_of_other_classes(odd, classes))
    for column, kind in _kinds(offer).items():
        if encoding and (agreed := encoding.columns.get(column)) and agreed.kind != kind:
            faults.append(_of_another_kind(column, kind, agreed.kind))
    return next(iter(faults), None)


def keys(offer: Offer, labels: Sequence[Any]) -> list[Any]:
    """Return the form in which labels are matched. A table's are categories."""
    is_text = offer.form and labels and isinstance(labels[0], str)
    return categories(pl.Series(labels)).to_list() if is_text else list(labels)


def _kinds(offer: Offer) -> dict[str, ColumnKind]:
    if offer.summary:
        return {name: own.kind for name, own in offer.summary.columns.items() if own.count}
    return {name: own.kind for name, own in (offer.outline or {}).items() if own.kind}


def _differences(offer: Offer, wanted: tuple[str, ...]) -> Iterator[str]:
    for own, usual in zip(_properties(offer), wanted, strict=True):
        if own != usual:
            yield f"has {own}, but the run has {usual}"
    described = offer.summary.columns if offer.summary else offer.outline or ()
    if offer.form and (odd := sorted(set(described).difference(offer.form.columns))):
        yield (
            f"has the column {odd[0]!r:.80}, which the other sites lack. Remove it, or withhold "
            "it in the site's policy"
        )


def _of_another_kind(column: str, own: str, usual: str) -> str:
    return f"has a {own} in the column {column!r:.80}, where the run has a {usual}"


def _of_other_classes(own: object, usual: object) -> str:
    return f"has the label(s) {own!s:.200}, and the run's are {usual!s:.200}"


def _properties(offer: Offer) -> tuple[str, ...]:
    form, is_text = offer.form, bool(offer.classes) and isinstance(offer.classes[0], str)
    size = " (for images, set data.image_size)" if len(offer.shape) == 3 else ""
    labels = "text labels" if is_text else "numeric labels"
    return (
        f"a table of {len(form.columns)} columns" if form else f"rows of shape {offer.shape}{size}",
        f"the label {', '.join(map(repr, form.outcomes))}" if form else "no table",
        "uint8 pixels, which are scaled" if offer.stored_as == "uint8" else "plain values",
        labels if offer.classes else f"{offer.outputs} number(s) to predict",
        _described(offer),
    )


def _described(offer: Offer) -> str:
    if not (targets := offer.targets):
        return "one class or a row of numbers as a target"
    labels = f" {offer.classes!s:.200}" if targets.kind == "label sets" else ""
    return f"{targets.kind}{labels} as targets ({targets.stored_as} of shape {targets.shape})"
