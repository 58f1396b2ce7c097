"""Every method on both engines against plain PyTorch, in float64."""

import pytest
import torch

from tests.helpers import assert_same, seeded, sites, small_cnn, small_mlp, train, with_base
from tests.replay import Replay

METHODS = {
    "ssl": {"method.name": "ssl"},
    "sfl-v1": {"method.name": "sfl-v1"},
    "sfl-v2": {"method.name": "sfl-v2"},
    "sfl-v2 by client": {"method.name": "sfl-v2", "method.order": "client"},
    "sfl-v2 reusing": {"method.name": "sfl-v2", "method.reuse": 3, "method.server_lr": 0.02},
    "fedavg": {"method.name": "fedavg"},
    "dsgd": {"method.name": "dsgd"},
    "dsgd, complete": {"method.name": "dsgd", "method.topology": "complete"},
    "central": {"method.name": "central"},
}
RULES = {
    "plain": {},
    "momentum, sqrt, partial, mean": {
        "train.momentum": 0.8,
        "train.weight_decay": 0.01,
        "train.schedule": "sqrt",
        "train.aggregation": "partial",
        "train.output": "mean",
        "train.threads": 2,
    },
    "adam, harmonic, unbiased, weighted": {
        "train.optimizer": "adam",
        "train.weight_decay": 0.01,
        "train.schedule": "harmonic",
        "train.aggregation": "unbiased",
        "train.output": "weighted",
    },
    "epochs, by size, decay": {
        "train.local_epochs": 2,
        "train.sampling": "size",
        "train.schedule": "harmonic",
        "train.weight_decay": 0.05,
    },
    "adamw, full batch, equal": {
        "train.optimizer": "adamw",
        "train.weight_decay": 0.1,
        "train.batch_size": "full",
        "method.weighting": "equal",
    },
}


def check(settings, model, data):
    expected, losses = Replay(with_base(settings), model, data).run()
    traffic = []
    for engine in ("eager", "batched"):
        result = train(settings | {"train.engine": engine}, model, data)
        assert result.summary["engine"] == engine
        assert_same(result.state_dict(), expected)
        assert [line["train_loss"] for line in result.metrics] == pytest.approx(losses, abs=1e-9)
        traffic.append([(line["bytes_up"], line["bytes_down"]) for line in result.metrics])
    assert traffic[0] == traffic[1]
    moved = [(expected[name] - old).abs().max() for name, old in model.named_parameters()]
    assert min(moved) > 1e-4


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("method", METHODS)
def test_unequal_clients_with_batch_norm_and_dropout(method, rules):
    common = {"model.cut": "drop1", "train.clients_per_round": 3, "train.lr": 0.03, "train.k0": 5}
    check(common | METHODS[method] | RULES[rules], seeded(small_cnn), sites((2, 6, 6)))


@pytest.mark.parametrize("method", METHODS)
def test_regression_with_every_client(method):
    data = {name: (x, torch.sin(x[:, :3])) for name, (x, _) in sites().items()}
    settings = {"model.cut": "fc1", "train.loss": "mse", "train.lr": 0.05, "train.local_epochs": 1}
    check(settings | METHODS[method], seeded(small_mlp), data)
