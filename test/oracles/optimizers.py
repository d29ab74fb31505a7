"""PyTorch's optimisers, clipping, groups, schedules and losses. Run it to write test/fixtures/optimizers.json."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR, StepLR

ITEMS, BATCH, EPOCHS, STEPS = 23, 7, 5, 20
torch.manual_seed(0)


def seeded(*shape):
    return (torch.randn(shape) * 32).round() / 64


def host(x):
    return dict(shape=list(x.shape), data=x.detach().flatten().tolist())


start = dict(hidden=seeded(6, 4), bias=seeded(6), tied=seeded(6, 6), output=seeded(3, 6))
x, y, labels = seeded(ITEMS, 4), seeded(ITEMS, 3), torch.randint(3, (ITEMS,))


def forward(p, x):
    h = F.linear(x, p["hidden"], p["bias"]).tanh()
    return F.linear(F.linear(F.linear(h, p["tied"]).tanh(), p["tied"]), p["output"])


def run(make, schedule=None, clip=float("inf"), reduction="mean"):
    p = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = make(p)
    scheduler = schedule and schedule(optimizer)
    losses, norms, rates = [], [], []
    for inputs, targets in list(zip(x.split(BATCH), y.split(BATCH))) * EPOCHS:
        loss = F.mse_loss(forward(p, inputs), targets, reduction=reduction)
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(p.values(), clip).item())
        losses.append(loss.item() / (len(inputs) if reduction == "sum" else 1))
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return dict(losses=losses, norms=norms, rates=rates, bias=host(p["bias"])["data"])


def grouped(p, rate):
    return [
        dict(params=[p["hidden"], p["tied"]]),
        dict(params=[p["bias"]], weight_decay=0),
        dict(params=[p["output"]], lr=rate / 4),
    ]


def warm_cosine(optimizer):
    parts = [LinearLR(optimizer, 1 / 4, total_iters=3), CosineAnnealingLR(optimizer, STEPS - 3, eta_min=0.01)]
    return SequentialLR(optimizer, parts, [3])


def estimate(values):
    return dict(mean=values.double().mean().item(), standardError=values.double().std().item() / ITEMS**0.5)


logits = forward(start, x)
fixture = dict(
    start={name: host(value) for name, value in start.items()},
    x=host(x),
    y=host(y),
    labels=labels.tolist(),
    evaluation=dict(
        loss=estimate(F.cross_entropy(logits, labels, reduction="none")),
        accuracy=estimate(logits.argmax(-1) == labels),
        dense=estimate(logits.argmax(-1) == y.argmax(-1)),
    ),
    runs=dict(
        plain=run(lambda p: SGD(p.values(), lr=0.1)),
        momentum=run(lambda p: SGD(p.values(), lr=0.05, momentum=0.9, weight_decay=0.1)),
        nesterov=run(lambda p: SGD(p.values(), lr=0.05, momentum=0.8, nesterov=True)),
        sum=run(lambda p: SGD(p.values(), lr=0.005), reduction="sum"),
        clipped=run(lambda p: SGD(p.values(), lr=0.1), clip=0.5),
        cosine=run(lambda p: SGD(p.values(), lr=0.2), warm_cosine),
        sgdGroups=run(
            lambda p: SGD(grouped(p, 0.1), lr=0.1, momentum=0.5, weight_decay=0.2), lambda o: StepLR(o, 6, 0.5)
        ),
        adamWGroups=run(
            lambda p: AdamW(grouped(p, 0.02), lr=0.02, weight_decay=0.5), lambda o: LinearLR(o, 1, 0, STEPS), clip=0.5
        ),
    ),
)
path = Path(__file__).parent.parent / "fixtures" / "optimizers.json"
path.write_text(json.dumps(fixture, separators=(",", ":")) + "\n")
