"""
torch.nn's layers: their state dicts, results and gradients. Run it to write test/fixtures/nn-layers.jsonl.
test/train/pytorch-layers.test.ts has our side of each case, under the same name.
"""

import base64
import json
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

NAMES = {torch.float32: "f32", torch.int32: "i32", torch.int64: "i64", torch.bool: "bool"}
lines = []


def stored(tensors):
    def one(x):
        return [NAMES[x.dtype], list(x.shape), base64.b64encode(x.detach().contiguous().numpy().tobytes()).decode()]

    return {name: one(x) for name, x in tensors.items()}


def case(name, make, call=lambda layer, x: layer(x), training=True, **inputs):
    """An input is a shape or a tensor. The loss weights each result by the sine of its index, so that all differ."""
    torch.manual_seed(zlib.crc32(name.encode()))
    layer = make().train(training)
    for key, value in layer.state_dict().items():
        if value.is_floating_point():
            value.add_(torch.rand_like(value) / 4)
        else:
            value.add_(3)
    inputs = {key: x if torch.is_tensor(x) else torch.randn(x, requires_grad=True) for key, x in inputs.items()}
    before = stored(layer.state_dict())
    results = call(layer, **inputs)
    results = results if isinstance(results, dict) else dict(output=results)
    sum((y.flatten() * torch.arange(y.numel()).sin()).sum() for y in results.values()).backward()
    gradients = {key: x.grad for key, x in [*inputs.items(), *layer.named_parameters()] if x.requires_grad}
    parts = dict(inputs=inputs, results=results, gradients=gradients, buffers=dict(layer.named_buffers()))
    record = dict(name=name, training=training, stateDict=before, **{key: stored(x) for key, x in parts.items()})
    lines.append(json.dumps(record, separators=(",", ":")))


case("batchNorm of vectors", lambda: nn.BatchNorm1d(5), x=(6, 5))
case("batchNorm of images", lambda: nn.BatchNorm2d(3, eps=0.1, momentum=0.3), x=(2, 3, 5, 4))
case("batchNorm of one volume", lambda: nn.BatchNorm3d(2, momentum=None, affine=False), x=(1, 2, 2, 3, 3))
case("batchNorm in evaluation", lambda: nn.BatchNorm1d(3), training=False, x=(2, 3, 9))
case("batchNorm without tracking", lambda: nn.BatchNorm1d(3, track_running_stats=False), training=False, x=(2, 3, 9))
case("batchNorm called twice", lambda: nn.BatchNorm1d(3, momentum=None), lambda m, x: m(m(x).square()), x=(7, 3))
case(
    "batchNorm in a sequence",
    lambda: nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(0), nn.Linear(3, 2)),
    x=(2, 2, 4, 4),
)

case("groupNorm", lambda: nn.GroupNorm(2, 6), x=(2, 6, 3, 3))
case("groupNorm without parameters", lambda: nn.GroupNorm(3, 6, eps=0.1, affine=False), x=(2, 6, 5))

case("convTranspose1d", lambda: nn.ConvTranspose1d(3, 2, 4, stride=2, padding=1), x=(2, 3, 5))
case(
    "convTranspose2d",
    lambda: nn.ConvTranspose2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), output_padding=(1, 0), groups=2),
    x=(2, 4, 3, 3),
)
case("convTranspose2d without a batch", lambda: nn.ConvTranspose2d(2, 1, 2, dilation=2, bias=False), x=(2, 3, 3))
case("conv1d with same padding", lambda: nn.Conv1d(2, 3, 4, padding="same"), x=(2, 2, 6))
case("conv2d with same padding", lambda: nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)), x=(1, 2, 4, 5))
case("conv2d with uneven padding", lambda: nn.Conv2d(2, 3, 3, 2), lambda m, x: m(F.pad(x, (2, 0, 0, 1))), x=(2, 2, 4, 5))


def attention(**options):
    return lambda: nn.MultiheadAttention(8, 2, **{"batch_first": True, **options})


def attend(layer, x, keys=None, values=None, mask=None, padding=None):
    keys = x if keys is None else keys
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask
    if mask is not None and mask.dim() == 4:
        mask = mask.flatten(0, 1)
    return layer(x, keys, keys if values is None else values, attn_mask=mask, key_padding_mask=padding)[0]


def causal(layer, x, keys=None, **rest):
    queries, length = x.shape[1], (x if keys is None else keys).shape[1]
    return attend(layer, x, keys, mask=torch.ones(queries, length, dtype=torch.bool).tril(length - queries), **rest)


PADDING = torch.tensor([[False] * 5, [False, False, True, False, True]])
ALLOWED = torch.arange(15).reshape(3, 5) % 4 != 1
case("multiheadAttention of itself", attention(), attend, x=(2, 5, 8))
case("multiheadAttention, causal", attention(bias=False), causal, x=(2, 5, 8), padding=PADDING)
case("multiheadAttention, causal over more keys", attention(), causal, x=(2, 3, 8), keys=(2, 5, 8), padding=PADDING)
case("multiheadAttention across", attention(), attend, x=(2, 3, 8), keys=(2, 5, 8), mask=ALLOWED, padding=PADDING)
case(
    "multiheadAttention of other widths",
    attention(kdim=3, vdim=6, batch_first=False),
    attend,
    **dict(x=(3, 2, 8), keys=(5, 2, 3), values=(5, 2, 6), mask=(2, 2, 3, 5), padding=(2, 5)),
)
case("multiheadAttention without a batch", attention(dropout=0.5), attend, False, x=(5, 8), padding=PADDING[1])


def recur(layer, x, hidden=None, cell=None, lengths=None):
    if lengths is not None:
        x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, final = layer(x, hidden if cell is None else (hidden, cell))
    if lengths is not None:
        output, _ = pad_packed_sequence(output, layer.batch_first)
    return dict(output=output, **dict(zip(["hidden", "cell"], final if isinstance(final, tuple) else [final])))


def penalized(layer, x):
    """A gradient as a result, so that the case checks second derivatives, which oneDNN's LSTM lacks."""
    with torch.backends.mkldnn.flags(enabled=False):
        output = layer(x)
    output = output[0] if isinstance(output, tuple) else output
    return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0]


case("batchNorm, differentiated twice", lambda: nn.BatchNorm1d(3), penalized, x=(4, 3, 2))

for name, kind, parts in [("lstm", nn.LSTM, ["hidden", "cell"]), ("gru", nn.GRU, ["hidden"])]:

    def variant(title, x, state=None, training=True, lengths=None, **options):
        inputs = dict.fromkeys(parts, state) if state else {}
        if lengths:
            inputs["lengths"] = torch.tensor(lengths, dtype=torch.int32)
        case(name + title, lambda: kind(3, 4, **{"batch_first": True, **options}), recur, training, x=x, **inputs)

    variant("", (2, 7, 3))
    variant(", stacked in both directions", (5, 2, 3), (4, 2, 4), num_layers=2, bidirectional=True, batch_first=False)
    variant(" of packed sequences", (3, 5, 3), (2, 3, 4), lengths=[2, 5, 1], bidirectional=True, bias=False)
    variant(" of one position without a batch", (1, 3), (2, 4), training=False, num_layers=2, dropout=0.5)
    variant(" that drops everything", (2, 3, 3), num_layers=2, dropout=1)
    case(f"{name} of a full vector of items", lambda: kind(1, 16, batch_first=True), lambda m, x: m(x)[0], x=(8, 2, 1))
    case(f"{name}, differentiated twice", lambda: kind(3, 4, batch_first=True), penalized, x=(2, 3, 3))
    case(f"{name} in a checkpoint", lambda: kind(3, 4, batch_first=True), lambda m, x: m(x)[0], x=(2, 3, 3))
    case(f"{name} in a scan", lambda: kind(3, 4, batch_first=True), lambda m, x: m(x)[0], x=(2, 3, 3))
    case(f"{name} of a scan's constant", lambda: kind(3, 4), lambda m, x: m(x.repeat(2, 1))[0] + m(x)[0].repeat(2, 1), x=(3, 3))

path = Path(__file__).parent.parent / "fixtures" / "nn-layers.jsonl"
path.write_text("\n".join(lines) + "\n")
