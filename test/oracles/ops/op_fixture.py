"""
Seeded inputs and the fixture writer for the scripts beside this one, which record what PyTorch computes.

A family of ops is three files: FAMILY.py here, the test/fixtures/ops/FAMILY.jsonl that running it writes, and our side
of each case, under the same name, in test/ops/cases/FAMILY.ts. A name starts with the op that it covers. Where ggml-ts
documents another result dtype than PyTorch's, the function here converts.
"""

import base64
import json
import sys
import zlib
from math import inf, nan
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import bfloat16 as bf16, float16 as f16, float32 as f32, float64 as f64, int32 as i32

NAMES = {
    torch.float32: "f32", torch.float64: "f64", torch.float16: "f16", torch.bfloat16: "bf16",
    torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64", torch.bool: "bool",
}  # fmt: skip
lines = []


# An input is a function of a generator, which is seeded by the case's name: so a new case changes no other.
def normal(*shape, dtype=torch.float32, scale=1):
    return lambda rng: torch.tensor(scale * rng.standard_normal(shape)).to(dtype)


def positive(*shape, dtype=torch.float32):
    return lambda rng: torch.tensor(rng.uniform(0.2, 3, shape)).to(dtype)


def integers(low, high, *shape, dtype=torch.int32):
    return lambda rng: torch.tensor(rng.integers(low, high, shape)).to(dtype)


def booleans(*shape):
    return integers(0, 2, *shape, dtype=torch.bool)


def given(values, dtype=torch.float32):
    return lambda _: torch.tensor(values, dtype=dtype)


def quantized(dtype, *shape):
    """PyTorch sees the decoded values, and the fixture holds gguf-py's blocks."""

    def make(rng):
        kind = gguf.GGMLQuantizationType[dtype.upper()]
        blocks = gguf.quantize(rng.standard_normal(shape).astype(np.float32), kind)
        values = torch.tensor(gguf.dequantize(blocks, kind))
        values.blocks = (dtype, blocks.tobytes())
        return values

    return make


def eight_bit(*shape):
    """Activations that lose nothing when a quantised product rounds them, so that its result can be checked tightly."""

    def make(rng):
        values = rng.integers(-127, 128, shape)
        values[..., ::32] = 127
        return torch.tensor(values / 64, dtype=torch.float32)

    return make


def weighted_sum(y):
    """Uneven, because a plain sum sends all ones upstream, which hides misplaced elements."""
    weights = (torch.sin(1.7 * torch.arange(y.numel(), dtype=torch.float64) + 0.3) + 0.25).float()
    return (y * weights.reshape(y.shape)).sum() if y.dim() else y.double() * weights[0]


def stored(x):
    plain = x.detach().flatten().clone(memory_format=torch.contiguous_format)
    dtype, data = getattr(x, "blocks", (NAMES[x.dtype], bytes(plain.untyped_storage())))
    return [dtype, list(x.shape), base64.b64encode(data).decode()]


def op(name, function, *cases, edge=False):
    """
    Records the value for each list of inputs, and its weighted sum's gradient for each float input.
    Edge cases have no gradients, and are compared without any absolute tolerance, signs of zero included.
    """
    for number, makers in enumerate(cases):
        rng = np.random.default_rng([zlib.crc32(name.encode()), number])
        inputs = [make(rng) for make in makers]
        for x in inputs:
            x.requires_grad_(x.is_floating_point() and not hasattr(x, "blocks") and not edge)
        value = function(*inputs)
        if value.requires_grad:
            weighted_sum(value).backward()
        gradients = [
            stored(torch.zeros_like(x) if x.grad is None else x.grad)
            if x.requires_grad and value.is_floating_point()
            else None
            for x in inputs
        ]
        case = dict(name=name, edge=edge, inputs=[stored(x) for x in inputs], value=stored(value), gradients=gradients)
        lines.append(json.dumps(case, separators=(",", ":")))


SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 1e-20, -1e-20, 200, -200, 1e30, -1e30]
FEW = [nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, -3]
SPECIAL_PAIRS = [given([[value] for value in FEW]), given(FEW)]
CUBE = [normal(2, 3, 4)]
EMPTY = [normal(2, 0, 3)]


def ties(*shape):
    return integers(-1, 2, *shape, dtype=f32)


def indices(values, dtype=i32):
    return given(values, dtype)


REPEATED = indices([3, 1, 3, 0, 3])
PER_ITEM = indices([[2, 2, 0], [1, 0, 1]])


def once_rounded(function):
    """For 16-bit inputs: computes in f32, as ggml-ts does, where PyTorch would round along the way."""
    return lambda x, *rest: function(x.float(), *[each.float() for each in rest]).to(x.dtype)


def unary(name, function, make=normal, special=SPECIAL):
    op(name, function, [make(2, 9)], [make()], [make(0, 2)], [make(5, dtype=f64)])
    op(name, once_rounded(function), [make(2, 3, dtype=f16)], [make(2, 3, dtype=bf16)])
    op(name, lambda x: function(x.double()).float(), [given(special)], edge=True)


def binary(name, function, make=normal, special=SPECIAL_PAIRS):
    op(name, function, [make(2, 9), make(2, 9)], [make(2, 1, 3), make(4, 1)], [make(), make(3)], [make(0, 2), make(1, 2)])
    op(name, function, special, edge=True)


def gradient_of(function):
    """The value of such a case is a gradient, so the gradients recorded for it are second derivatives."""
    return lambda x, *rest: torch.autograd.grad(weighted_sum(function(x, *rest)), x, create_graph=True)[0]


def save():
    path = Path(__file__).resolve().parents[2] / "fixtures" / "ops" / f"{Path(sys.argv[0]).stem}.jsonl"
    path.write_text("\n".join(lines) + "\n")
