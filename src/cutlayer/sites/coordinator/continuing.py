"""Under `model.start_from`, the sites are held to an earlier run's classes and encoding."""

from cutlayer.sites.coordinator.agreement import Agreement
from cutlayer.sites.coordinator.fit import misfit
from cutlayer.sites.transport.messages import Offer
from cutlayer.training.earlier_run import EarlierRun, fault


def unlike(earlier: EarlierRun, offer: Offer) -> str | None:
    """Say why a site's rows do not fit the earlier model, if they do not."""
    encoding = earlier.encoding
    if bool(encoding) != bool(offer.form and not offer.form.text):
        return "has another kind of rows than the earlier model was trained on"
    if bool(earlier.classes) != bool(offer.classes):
        return "has another kind of target than the earlier model was trained on"
    if encoding and offer.form:
        features = set(offer.form.columns).difference(offer.form.outcomes)
        if lacking := [name for name in encoding.columns if name not in features]:
            return f"has no column spelt {lacking[0]!r:.80}, which the earlier model needs"
    is_listed = offer.from_schema or (
        offer.targets and offer.targets.kind in ("label sets", "soft labels")
    )
    if is_listed and offer.classes != earlier.classes:
        return f"lists its classes otherwise than the earlier model, as {earlier.classes!s:.200}"
    return misfit(offer, offer, earlier.classes, encoding)


def continuing(earlier: EarlierRun, gathered: Agreement) -> Agreement:
    encoding, described = earlier.encoding, gathered.described
    if earlier.summary["input_scaling"]:
        raise fault(f"{earlier.path} standardised its inputs, which real sites do not.")
    if described and not (encoding and described.is_same(encoding)):
        raise fault(f"data.schema gives another encoding than {earlier.path} had. Use its schema.")
    return gathered.model_copy(update={"described": encoding, "inherited": earlier.classes})
