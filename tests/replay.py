"""The methods again in plain PyTorch, written from their definitions.

Only the random draws (clients, rows and dropout masks) come from cutlayer, through its plan.
"""

import copy
import math

import torch
from torch import nn
from torch.nn import functional

from cutlayer.experiment import validate
from cutlayer.plan import Plan


class Replay:
    def __init__(self, settings, model, data):
        self.experiment = validate({"data.source": "digits"} | settings)
        self.train, self.options = self.experiment.train, self.experiment.method
        self.data = dict(data)
        self.sizes = {name: len(y) for name, (_, y) in data.items()}
        self.data["pooled"] = [torch.cat(column) for column in zip(*data.values(), strict=True)]
        norm = any(isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) for part in model.modules())
        self.plan = Plan(self.experiment.seed, self.train, self.sizes, norm)
        self.model, self.losses = copy.deepcopy(model).train(), []
        self.k = self.train.local_epochs or self.train.local_steps

    def run(self):
        """The output model's state dict, and each round's training loss."""
        if self.options.name == "sfl-v2":
            self.at = list(dict(self.model.named_children())).index(self.experiment.model.cut) + 1
            self.server = self.optimizer(self.model[self.at :])
        history, losses = [], []
        for t in range(self.train.rounds):
            self.t, self.losses = t, []
            getattr(self, self.options.name.replace("-", "_"))()
            history.append(copy.deepcopy(self.model.state_dict()))
            losses.append(float(torch.cat(self.losses).mean()))
        return self.output(history), losses

    def output(self, history):
        if self.train.output == "last":
            return history[-1]
        times = range(1, len(history) + 1)
        weighted = self.train.output == "weighted"
        weights = [(self.train.k0 + t * self.k) ** 2 if weighted else 1 for t in times]
        return {
            name: sum(w * old[name] for w, old in zip(weights, history, strict=True)) / sum(weights)
            if last.is_floating_point()
            else last
            for name, last in history[-1].items()
        }

    def ssl(self):
        for visit in self.plan.visits(self.t):
            self.local(self.model, visit)

    def central(self):
        self.local(self.model, *self.plan.pooled_visits(self.t))

    def fedavg(self):
        visits = self.plan.visits(self.t)
        trained = {visit.client: self.local(copy.deepcopy(self.model), visit) for visit in visits}
        self.aggregate(self.model, trained)

    sfl_v1 = fedavg

    def dsgd(self):
        if not self.t:
            self.own = {name: copy.deepcopy(self.model) for name in self.sizes}
        for visit in self.plan.visits(self.t):
            self.local(self.own[visit.client], visit)
        count, complete = len(self.own), self.options.topology == "complete"
        apart = (torch.arange(count)[:, None] - torch.arange(count)).abs()
        edges = (apart > 0) & (complete | (apart == 1) | (apart == count - 1))
        degrees = edges.sum(dim=1).double()
        mixing = edges / (1 + torch.maximum(degrees[:, None], degrees))
        mixing += torch.diag(1 - mixing.sum(dim=1))
        states = [copy.deepcopy(model.state_dict()) for model in self.own.values()]
        everyone = torch.full((count,), 1 / count, dtype=torch.float64)
        for model, row in zip([*self.own.values(), self.model], [*mixing, everyone], strict=True):
            near = [(a, state) for a, state in zip(row, states, strict=True) if a > 0]
            model.load_state_dict(
                {
                    key: sum(a * state[key] for a, state in near)
                    if old.is_floating_point()
                    else max(state[key] for _, state in near)
                    for key, old in states[0].items()
                }
            )

    def sfl_v2(self):
        visits, back = self.plan.visits(self.t), self.model[self.at :]
        fronts = {visit.client: copy.deepcopy(self.model[: self.at]) for visit in visits}
        optimizers = {name: self.optimizer(front) for name, front in fronts.items()}
        turns = [(visit, step) for visit in visits for step in range(len(visit.batches))]
        if self.options.order == "step":
            turns.sort(key=lambda turn: turn[1])
        for visit, step in turns:
            x, y = self.batch(visit, step)
            front = fronts[visit.client]
            activations = self.forward(front, x, visit, step)
            received = activations.detach().requires_grad_()
            loss = self.loss(self.forward(back, received, visit, step), y)
            first = self.options.server_lr or self.train.lr
            self.update(self.server, self.rate(first, visit, step), loss)
            for use in range(self.options.reuse):
                if use:
                    activations = self.forward(front, x, visit, step)
                rate = self.rate(self.train.lr, visit, step)
                self.update(optimizers[visit.client], rate, (activations * received.grad).sum())
        self.aggregate(self.model[: self.at], fronts)

    def local(self, model, visit):
        optimizer = self.optimizer(model)
        for step in range(len(visit.batches)):
            x, y = self.batch(visit, step)
            loss = self.loss(self.forward(model, x, visit, step), y)
            self.update(optimizer, self.rate(self.train.lr, visit, step), loss)
        return model

    def batch(self, visit, step):
        return [column[visit.batches[step]] for column in self.data[visit.client]]

    @staticmethod
    def forward(model, x, visit, step):
        for name, layer in model.named_children():
            if isinstance(layer, nn.Dropout):
                x = x * torch.from_numpy(visit.kept(step, name, x.shape, layer.p)) / (1 - layer.p)
            else:
                x = layer(x)
        return x

    def loss(self, output, y):
        if self.train.loss == "mse":
            losses = ((output - y) ** 2 / 2).sum(dim=1)
        else:
            losses = functional.cross_entropy(output, y, reduction="none")
        self.losses.append(losses.detach())
        return losses.mean()

    def rate(self, first, visit, step):
        s, k0 = self.t * self.k + step * self.k // len(visit.batches), self.train.k0
        if self.train.schedule == "sqrt":
            return first * math.sqrt(k0 / (s + k0))
        return first * k0 / (s + k0) if self.train.schedule == "harmonic" else first

    def optimizer(self, model):
        decay = {"weight_decay": self.train.weight_decay}
        if self.train.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), momentum=self.train.momentum, **decay)
        kind = torch.optim.Adam if self.train.optimizer == "adam" else torch.optim.AdamW
        return kind(model.parameters(), **decay)

    @staticmethod
    def update(optimizer, lr, loss):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def aggregate(self, model, trained):
        equal, total = self.options.weighting == "equal", sum(self.sizes.values())
        c = {name: 1 / len(self.sizes) if equal else self.sizes[name] / total for name in trained}
        a = {
            "renormalised": {name: c[name] / sum(c.values()) for name in c},
            "partial": c,
            "unbiased": {name: c[name] * len(self.sizes) / len(c) for name in c},
        }[self.train.aggregation]
        buffers, new = dict(model.named_buffers()), {}
        for key, old in model.state_dict().items():
            own = {name: local.state_dict()[key] for name, local in trained.items()}
            if not old.is_floating_point():
                new[key] = max(own.values())
            elif key in buffers:
                new[key] = sum(c[name] * own[name] for name in c) / sum(c.values())
            else:
                new[key] = old + sum(a[name] * (own[name] - old) for name in c)
        model.load_state_dict(new)
