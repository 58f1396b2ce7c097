"""AFLAM's scaled updates as a defence under test: every client of a round sends φ ⊙ Δ."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from cutlayer.audit.attacks.unscaling import unscaled
from cutlayer.audit.listening import audited_plan
from cutlayer.draws import Key
from cutlayer.methods.aflam import Rule, Update
from cutlayer.models import Weights
from cutlayer.plan import Visit
from cutlayer.training.setup import Setup


def scaled_views(
    setup: Setup, scaling: str, attacked: Sequence[Visit], change_of: Callable[[Visit], Weights]
) -> dict[str, list[Weights]]:
    """What the naive and the informed attacker take each attacked visit's Δ to be."""
    rule = Rule.of(scaling.replace("scaled", "aflam"), setup.experiment.method)
    assert rule
    plan, sizes, total = audited_plan(setup), setup.context.sizes, setup.context.total_rows
    naive, informed = dict[Key, Weights](), dict[Key, Weights]()
    for visits in map(plan.visits, {visit.round_index for visit in attacked}):
        honest = [Update(change_of(v), sizes[v.client] / total, sum(v.rates), {}) for v in visits]
        sent = times_phi(honest, rule)
        for visit, update, undone in zip(visits, sent, unscaled(sent, rule), strict=True):
            naive[visit.key], informed[visit.key] = update.change, undone
    views = {"naive": naive, "informed": informed}
    return {attacker: [seen[visit.key] for visit in attacked] for attacker, seen in views.items()}


def times_phi(honest: Sequence[Update], rule: Rule) -> list[Update]:
    sent, active = [replace(u, change={}) for u in honest], sum(u.share for u in honest)
    for name, factors in rule.factors_by_tensor(honest, [{} for _ in honest]):
        phi = torch.stack([u.share * factor for u, factor in zip(honest, factors, strict=True)])
        for update, own, part in zip(sent, honest, phi * active / phi.sum(dim=0), strict=True):
            update.change[name] = part * own.change[name]
    return sent
