"""Small sites, and ways to make one of them fail."""

import os
from pathlib import Path

import numpy as np

from tests.helpers import sites
from tests.sites.parties import Consortium

THREE = {"ana": 40, "bo": 18, "cy": 27}
MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(6, 6).requires_grad_(False)
        self.fc1, self.bn, self.drop = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
        self.fc2, self.fc3 = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        rows = x.size(0)
        x = self.drop(self.bn(self.fc1(self.fixed(x))).tanh())
        return self.fc3(self.fc2(x.view(rows, -1)).tanh() + x)

def build():
    return Net()
"""
OWN_MODEL = {"model.name": "net.py:build", "model.cut": "drop"}
WITH_MODEL = ("--model", "net.py")
SECURE = {"privacy.secure_aggregation": True}


def small(settings, sizes=THREE):
    Path("rows").mkdir()
    Path("net.py").write_text(MODEL)
    for name, (x, y) in sites(sizes=sizes).items():
        np.savez(f"rows/{name}.npz", x=x.numpy(), y=y.numpy())
    base = {"data.source": "rows/*.npz", "model.hidden": [5, 4], "train.dtype": "float64"}
    base |= {"train.rounds": 4, "train.batch_size": 4, "train.device": "cpu"}
    base |= {} if "train.local_epochs" in settings else {"train.local_steps": 3}
    return Consortium({name: f"rows/{name}.npz" for name in sizes}, base | settings)


def before_sending(act):
    """For a site's process: `act(message, tensors, round)` comes before each message."""

    def prepare():
        from cutlayer.sites.site.folder import SiteFolder

        log = SiteFolder.log

        def logged(self, *sent):
            act(*sent)
            return log(self, *sent)

        SiteFolder.log = logged

    return prepare


def signal_itself(signal, in_round, at_message=2):
    seen = []

    def act(message, tensors, number):
        seen.append(number)
        if number == in_round and seen.count(number) == at_message:
            os.kill(os.getpid(), signal)

    return before_sending(act)
