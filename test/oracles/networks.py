"""Twenty steps of PyTorch's AdamW on a CNN and a transformer. Run it to write test/fixtures/networks.json."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

STEPS, BATCHES = 20, 4
VOCABULARY, POSITIONS, WIDTH, HEADS = 11, 7, 16, 2
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        # A bias on the keys has no gradient but rounding noise, which Adam would blow up.
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).view(len(x), POSITIONS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions.weight)))


def short(x):
    """Multiples of 1/256 keep the file small."""
    return (x * 256).round() / 256


def host(x):
    return dict(shape=list(x.shape), data=x.detach().flatten().tolist())


def run(model, batches):
    for parameter in model.parameters():
        parameter.data = short(parameter.data)
    start = {name: host(x) for name, x in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    losses = []
    for step in range(STEPS):
        x, labels = batches[step % BATCHES]
        loss = F.cross_entropy(model(x).flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return dict(parameters=start, batches=[dict(x=host(x), labels=host(y)) for x, y in batches], losses=losses)


cnn = nn.Sequential(
    nn.Conv2d(2, 4, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(4, 6, (3, 2), stride=(1, 2), groups=2),
    nn.ReLU(),
    nn.Flatten(2),
    nn.Conv1d(6, 5, 2, dilation=2, bias=False),
    nn.Flatten(),
    nn.Linear(20, 3),
)
images = [(short(torch.randn(5, 2, 10, 9)), torch.randint(3, (5,))) for _ in range(BATCHES)]
texts = [(ids[:, :-1], ids[:, 1:]) for ids in torch.randint(VOCABULARY, (BATCHES, 3, POSITIONS + 1))]
fixture = dict(cnn=run(cnn, images), transformer=run(Transformer(), texts))
path = Path(__file__).parent.parent / "fixtures" / "networks.json"
path.write_text(json.dumps(fixture, separators=(",", ":")) + "\n")
