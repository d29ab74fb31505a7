"""PyTorch's optimisers where a loss leaves some `grad` None. Run it to write test/fixtures/unused-parameters.json."""

import json
from pathlib import Path

import torch
from torch.optim import SGD, AdamW

# A step has one micro-batch for each letter. Its loss uses the trunk and that head, and none uses "spare".
STEPS = ["a", "a", "b", "ab", "bb", "a", "aa", "b", "ba", "a"]
START = dict(trunk=[0.5, -1.0], a=[1.5, 0.25], b=[-0.75, 2.0], spare=[3.0, -4.0])


def run(make):
    p = {name: torch.tensor(values, requires_grad=True) for name, values in START.items()}
    optimizer = make(p.values())
    history = []
    for heads in STEPS:
        optimizer.zero_grad()
        for head in heads:
            ((p["trunk"] * p[head] - 1).square().sum() / len(heads)).backward()
        torch.nn.utils.clip_grad_norm_(p.values(), 4)
        optimizer.step()
        history.append(torch.cat(list(p.values())).tolist())
    return history


runs = dict(
    adamW=run(lambda p: AdamW(p, lr=0.1, weight_decay=0.5)),
    sgd=run(lambda p: SGD(p, lr=0.05, momentum=0.9, weight_decay=0.5)),
)
path = Path(__file__).parent.parent / "fixtures" / "unused-parameters.json"
path.write_text(json.dumps(dict(steps=STEPS, start=START, runs=runs), separators=(",", ":")) + "\n")
