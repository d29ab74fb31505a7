"""Twenty steps of PyTorch's AdamW on a small MLP. Run it to write test/fixtures/adamw.json."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

STEPS, BATCHES = 20, 4
torch.manual_seed(0)


def seeded(*shape):
    return (torch.randn(shape) * 32).round() / 64


def host(x):
    return dict(shape=list(x.shape), data=x.detach().flatten().tolist())


def run(rates, **settings):
    layers = [[x.clone().requires_grad_() for x in layer] for layer in start]
    optimizer = torch.optim.AdamW([x for layer in layers for x in layer], **settings)
    losses = []
    for step in range(STEPS):
        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        x, labels = batches[step % BATCHES]
        # The middle layer is used twice.
        for layer in layers[0], layers[1], layers[1]:
            x = F.linear(x, *layer).tanh()
        loss = F.cross_entropy(F.linear(x, *layers[2]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    last = layers[2][0]
    ends = dict(weight=last, mean=optimizer.state[last]["exp_avg"], meanSquare=optimizer.state[last]["exp_avg_sq"])
    return dict(rates=rates, losses=losses, **{name: host(x)["data"] for name, x in ends.items()})


start = [[seeded(outputs, inputs), seeded(outputs)] for outputs, inputs in [(9, 5), (9, 9), (3, 9)]]
batches = [(seeded(6, 5), torch.randint(3, (6,))) for _ in range(BATCHES)]
fixture = dict(
    layers=[dict(weight=host(weight), bias=host(bias)) for weight, bias in start],
    batches=[dict(x=host(x), labels=labels.tolist()) for x, labels in batches],
    defaults=run(None),
    tuned=run(None, lr=0.03, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.3),
    scheduled=run([0.05 / (step + 1) for step in range(STEPS)], betas=(0.0, 0.999)),
)
(Path(__file__).parent.parent / "fixtures" / "adamw.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")
