"""Ordinary modules train unedited, cut or whole, on either engine."""

import copy

import pytest
import torch
from torch import nn

from cutlayer import InputError
from tests import own_models
from tests.helpers import assert_same, layers, rows, seeded, sites, train
from tests.own_models import CASES, RANDOM_CASES


@pytest.mark.parametrize("case", CASES)
def test_the_halves_take_the_steps_of_the_uncut_module(case):
    build, shape, cut, stackable = CASES[case]
    model, (x, y) = seeded(build), rows(7, shape)
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(x), y).backward()
        optimizer.step()

    steps = {"rounds": 2, "local_steps": 2, "batch_size": "full", "lr": 0.1}
    settings = {"method.name": "sfl-v2", "model.cut": cut, "train": steps}
    result = train(settings | {"train.engine": "eager"}, model, {"only": (x, y)}, test=(x, y))
    assert_same(result.state_dict(), expected.state_dict())
    loss = nn.functional.cross_entropy(expected.eval()(x), y)
    assert result.summary["test_loss"] == pytest.approx(loss.item(), abs=1e-9)

    auto = train(settings, model, {"only": (x, y)})
    assert auto.summary["engine"] == ("batched" if stackable else "eager")
    assert bool(auto.summary["engine_fallback"]) != stackable


@pytest.mark.parametrize("method", ["sfl-v1", "sfl-v2"])
@pytest.mark.parametrize("case", [name for name in CASES if CASES[name][-1]])
def test_batched_matches_eager(case, method):
    build, shape, cut, _ = CASES[case]
    settings = {"method.name": method, "model.cut": cut, "train.local_epochs": 1}
    eager, batched = (
        train(settings | {"train.engine": engine}, seeded(build), sites(shape))
        for engine in ("eager", "batched")
    )
    assert_same(batched.state_dict(), eager.state_dict())
    for key in ("bytes_up", "bytes_down"):
        assert batched.summary[key] == eager.summary[key]


@pytest.mark.parametrize("case", RANDOM_CASES)
def test_draws_are_the_same_whole_cut_or_stacked(case):
    build, shape, cuts, stackable = RANDOM_CASES[case]
    model, data = seeded(build), sites(shape)
    full = {"train.batch_size": "full"}
    whole = train(full | {"method.name": "fedavg"}, model, data)
    assert whole.summary["engine"] == ("batched" if stackable else "eager")
    for cut in cuts:
        halves = train(full | {"model.cut": cut, "train.engine": "eager"}, model, data)
        assert_same(halves.state_dict(), whole.state_dict())
    # With full batches, only the model's own draws can depend on the seed.
    other = train(full | {"method.name": "fedavg", "seed": 1}, model, data)
    assert abs(other.summary["train_loss"] - whole.summary["train_loss"]) > 1e-6


def test_token_ids_reach_an_embedding_as_integers():
    model = layers(embed=nn.Embedding(9, 4), flatten=nn.Flatten(), fc=nn.Linear(24, 3)).double()
    data = {name: ((x * 2).long() % 9, y) for name, (x, y) in sites().items()}
    eager, auto = (train({"train.engine": name}, model, data) for name in ("eager", "auto"))
    assert_same(auto.state_dict(), eager.state_dict())
    data["ed"][0][-1, 0] = 9
    with pytest.raises(InputError, match="index out of range"):
        train({}, model, data)


def test_a_model_that_cannot_be_traced_trains_whole_and_says_why():
    class Moody(own_models.Skips):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    result = train({"method.name": "fedavg"}, seeded(Moody))
    assert result.summary["engine"] == "eager"
    assert "cannot be traced" in result.summary["engine_fallback"]
    with pytest.raises(InputError, match=r"control flow.*No cut works.*fedavg"):
        train({}, seeded(Moody))
    with pytest.raises(InputError, match='"batched" cannot run this model'):
        train({"method.name": "fedavg", "train.engine": "batched"}, seeded(Moody))


def test_a_change_through_a_view_falls_back_rather_than_going_wrong():
    class ThroughView(nn.Module):
        def forward(self, x):
            x.view(-1).mul_(3)
            return x

    model = seeded(own_models.around, ThroughView())
    auto, eager = (train({"train.engine": name}, model) for name in ("auto", "eager"))
    assert "changed their results" in auto.summary["engine_fallback"]
    assert_same(auto.state_dict(), eager.state_dict(), 0)
