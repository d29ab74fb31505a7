"""
What PyTorch computes for each public op. Run it to write test/fixtures/ops.jsonl.

To add a case, add a line here, and a line of the same name in test/ops/pytorch-cases.ts. A name starts with the op
that it covers. Where ggml-ts documents another result dtype than PyTorch's, the function here converts.
"""

import sys
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float32 as f32, float64 as f64
from torch import int8 as i8, int16 as i16, int32 as i32, int64 as i64

sys.dont_write_bytecode = True
from op_fixture import booleans, eight_bit, given, integers, op, positive, quantized, save, weighted_sum
from op_fixture import normal as r

SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 1e-20, -1e-20, 200, -200, 1e30, -1e30]
FEW = [nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, -3]
SPECIAL_PAIRS = [given([[value] for value in FEW]), given(FEW)]
CUBE = [r(2, 3, 4)]
EMPTY = [r(2, 0, 3)]


def ties(*shape):
    return integers(-1, 2, *shape, dtype=f32)


def indices(values, dtype=i32):
    return given(values, dtype)


def once_rounded(function):
    """For 16-bit inputs: computes in f32, as ggml-ts does, where PyTorch would round along the way."""
    return lambda x, *rest: function(x.float(), *[each.float() for each in rest]).to(x.dtype)


# Elementwise


def unary(name, function, make=r, special=SPECIAL):
    op(name, function, [make(2, 9)], [make()], [make(0, 2)], [make(5, dtype=f64)])
    op(name, once_rounded(function), [make(2, 3, dtype=f16)], [make(2, 3, dtype=bf16)])
    op(name, lambda x: function(x.double()).float(), [given(special)], edge=True)


def binary(name, function, make=r, special=SPECIAL_PAIRS):
    op(name, function, [make(2, 9), make(2, 9)], [make(2, 1, 3), make(4, 1)], [make(), make(3)], [make(0, 2), make(1, 2)])
    op(name, function, special, edge=True)


for name in "neg abs square exp expm1 tanh erf floor ceil trunc round sigmoid".split():
    unary(name, getattr(torch, name))
for name in "reciprocal sqrt rsqrt log log1p".split():
    unary(name, getattr(torch, name), positive)
for name in "sin", "cos":
    unary(name, getattr(torch, name), special=SPECIAL[:-2] + [1e5, -1e7])  # Generated kernels are exact up to 1e7.
unary("sign", torch.sign)
unary("relu", F.relu, special=[value for value in SPECIAL if value != 0])  # PyTorch's relu(-0) varies by CPU.
unary("silu", F.silu)
unary("gelu", F.gelu, special=[value for value in SPECIAL if value != inf])  # So does its gelu(inf).
unary("gelu tanh", lambda x: F.gelu(x, approximate="tanh"))
op("relu", F.relu, [ties(3, 4)], [integers(-5, 5, 7)])
op("abs", torch.abs, [ties(3, 4)], [integers(-5, 5, 7)])
op("sign", torch.sign, [integers(-5, 5, 7)])
op("neg", torch.neg, [integers(-5, 5, 7)])
op("floor", torch.floor, [integers(-5, 5, 7)])
op("exp", torch.exp, [integers(-5, 5, 7)])
op("sigmoid", torch.sigmoid, [r(3, 5, scale=40)])
op("silu", F.silu, [r(3, 5, scale=40)])
op("sin", torch.sin, [r(3, 5, scale=1e4)])

for name in "add sub mul div eq ne lt le gt ge".split():
    binary(name, getattr(torch, name))
    op(name, getattr(torch, name), [integers(-3, 3, 2, 5), integers(1, 3, 5)], [ties(2, 5), integers(1, 3, 5)])
for name in "maximum minimum".split():
    binary(name, getattr(torch, name), special=[given([[value] for value in FEW if value != 0]), given(FEW)])
    op(name, getattr(torch, name), [ties(3, 4), ties(4)], [integers(-3, 3, 2, 5), integers(-3, 3, 5)])
binary("pow", torch.pow, positive)
op("pow", torch.pow, [given([0, 0, 0, 2]), given([0, 1, 2, 0])])
for a, b in [(f16, f16), (bf16, bf16), (f16, bf16), (f16, f32), (f32, f64), (i32, f16), (i32, i64), (torch.bool, f32)]:
    op("mul", torch.mul, [r(2, 3, dtype=a, scale=3), r(2, 3, dtype=b, scale=3)])
op("mul", torch.mul, [indices([46341, -2147483647, 123456789]), indices([46341, 3, 987654321])])
op("add", lambda a, b: a.int() + b.int(), [integers(100, 127, 4, dtype=i8), integers(0, 999, 4, dtype=i16)], [booleans(6), booleans(6)])
op("add", torch.add, [quantized("q8_0", 2, 32), r(32)])
op("add number", lambda x: x + 1.5, [r(2, 3)], [r(3, dtype=f16)], [r(3, dtype=f64)], [integers(0, 9, 3)])
op("sub whole number", lambda x: x - 3, [r(2, 3)], [integers(0, 9, 3)], [integers(0, 2**40, 3, dtype=i64)])
op("mul number", lambda x: x * -0.1, [r(2, 3)], [r(3, dtype=bf16)], [r(3, dtype=f64)])
op("div number", lambda x: x / 3, [r(2, 3)], [integers(0, 9, 3)])
op("pow 2", lambda x: x**2, [r(2, 3)])
op("pow 3", lambda x: x**3, [r(2, 3)])
op("pow -0.5", lambda x: x**-0.5, [positive(2, 3)])
op("maximum number", lambda x: torch.maximum(x, torch.tensor(0.0)), [ties(3, 4)])
op("gt number", lambda x: x > 0.5, [r(2, 3)], [integers(-1, 3, 7)])
op("eq number", lambda x: x == 0.1, [given([0.1, 0.2])], [given([0.1, 0.2], f16)], [given([0.1, 0.2], f64)])
op("clamp", lambda x: x.clamp(-1, 0.5), [r(3, 5)], [r(7, dtype=f16)])
op("clamp", lambda x: torch.where((x >= -1) & (x <= 0.5), x, x.clamp(-1, 0.5)), [ties(3, 4)])  # We pass the gradient at a bound.
op("clamp", lambda x: x.clamp(-1, 0.5), [given(SPECIAL)], edge=True)
op("clamp min", lambda x: x.clamp(min=0), [r(3, 5)], [integers(-3, 3, 7)])
op("clamp tensors", lambda x, low, high: x.clamp(-low, high), [r(3, 5, scale=3), positive(5), positive(3, 1)])
op("logicalNot", torch.logical_not, [booleans(2, 9)], [given(FEW)])
for name in "And Or Xor".split():
    op("logical" + name, getattr(torch, "logical_" + name.lower()), [booleans(3, 9), booleans(9)], SPECIAL_PAIRS)
op("where", torch.where, [booleans(2, 9), r(2, 9), r(2, 9)], [booleans(2, 1, 3), r(4, 1), r(3)], [booleans(5), integers(0, 9, 5), r(5, dtype=f16)])
op("where number", lambda c, x: torch.where(c, x, -2.0), [booleans(3, 4), r(4)])
op("where numbers", lambda c: torch.where(c, 1.0, -inf), [booleans(3, 4)])
op("to f32", lambda x: x.float() * 1, *[[r(2, 5, dtype=each, scale=9)] for each in (f16, bf16, f64, i8, i16, i32, i64, torch.bool)])
op("to f32", lambda x: x.float() * 1, [quantized("q8_0", 2, 32)], [quantized("q4_0", 2, 32)])
for name, dtype in dict(f16=f16, bf16=bf16).items():
    op("to " + name, lambda x: x.to(dtype), [r(2, 9)], [integers(0, 5000, 5)])
    op("to " + name, lambda x: x.to(dtype), [given(SPECIAL + [65504, 65519, 65520, 6e-8, 2.9e-8, 2049, 2051, 257, 259])], edge=True)
op("to i32", lambda x: x.int(), [r(2, 9, scale=9)], [booleans(5)])
op("to bool", lambda x: x.bool(), [given(SPECIAL)], [indices([0, 256, -1])])

# Reductions


def over_axes(name, function):
    op(name, lambda x: function(x, (0, 1, 2), False), CUBE, [r(1, 1, 1)], [r(2, 1, 37)])
    op(name + " -1", lambda x: function(x, -1, False), CUBE, [r(3, 1)], [r(0, 3)], [r(2, 37)], [r(2, 3, dtype=f64)])
    op(name + " -1", once_rounded(lambda x: function(x, -1, False)), [r(2, 9, dtype=f16)], [r(2, 9, dtype=bf16)])
    op(name + " 0", lambda x: function(x, 0, False), CUBE, [r(3, 11)])
    op(name + " 1 kept", lambda x: function(x, 1, True), CUBE)
    op(name + " 0 and 2", lambda x: function(x, (0, 2), False), [r(2, 3, 2, 2)])


over_axes("sum", torch.sum)
over_axes("mean", torch.mean)
over_axes("max", torch.amax)
over_axes("min", torch.amin)
over_axes("logsumexp", torch.logsumexp)
ROWS_WITH_SPECIALS = [given([[1, nan, 2], [inf, 1, 2], [-inf, -inf, -inf], [-inf, 1, 2], [inf, -inf, 0], [1000, 999, -1000]])]
for name, function in dict(sum=torch.sum, max=torch.amax, min=torch.amin, logsumexp=torch.logsumexp).items():
    op(name + " -1", lambda x: function(x, -1), ROWS_WITH_SPECIALS, edge=True)
op("sum -1", lambda x: x.sum(-1), [r(2, 0)])
op("sum -1", lambda x: x.sum(-1).int(), [integers(-9, 9, 2, 11)], [booleans(2, 11)])
op("mean -1", lambda x: x.float().mean(-1), [r(2, 0)], [integers(-9, 9, 2, 5)])
op("logsumexp -1", lambda x: x.logsumexp(-1), [r(2, 0)])
op("max -1", lambda x: x.amax(-1), [ties(3, 9)], [integers(-9, -1, 2, 11)])
op("min 0", lambda x: x.amin(0), [ties(4, 3)], [integers(1, 9, 2, 11)])
op("var", torch.var, CUBE, [given([1000.5, 1001.5, 999, 1003])])
op("var 1 kept, uncorrected", lambda x: x.var(1, correction=0, keepdim=True), CUBE, [r(2, 1, 3)])
for name, function in dict(softmax=F.softmax, logSoftmax=F.log_softmax).items():
    op(name, lambda x: function(x, -1), CUBE, [r(2, 37)], [r(3, 1)], [r(2, 0)], [r(0, 3)], [r(2, 5, scale=100)], [r(2, 3, dtype=f64)])
    op(name, once_rounded(lambda x: function(x, -1)), [r(2, 5, dtype=f16)], [r(2, 5, dtype=bf16)])
    op(name, lambda x: function(x, -1), [given([[1, nan, 2], [-inf, 1, 2], [inf, 1, 2]])], edge=True)
    op(name + " 1", lambda x: function(x, 1), CUBE)

# Views, and putting tensors together

op("reshape", lambda x: x.reshape(4, -1), CUBE, [r(4, dtype=f16)], [integers(0, 9, 2, 6)], EMPTY)
op("flatten", torch.flatten, CUBE, [r()], EMPTY)
op("flatten 1 to 2", lambda x: x.flatten(1, 2), [r(2, 3, 2, 2)])
op("squeeze", torch.squeeze, [r(1, 3, 1, 2)], [r(1)])
op("squeeze -2", lambda x: x.squeeze(-2), [r(1, 3, 1, 2)])
op("unsqueeze", lambda x: x.unsqueeze(1).unsqueeze(-1), [r(2, 3)])
op("permute", lambda x: x.permute(2, 0, 1), CUBE, EMPTY, [booleans(2, 3, 4)], [r(2, 3, 2, dtype=bf16)])
op("transpose", lambda x: x.mT, CUBE, [r(9, 1)], [r(1, 9)], [quantized("q4_0", 2, 32)])
op("transpose 0 and 2", lambda x: x.transpose(0, 2), CUBE)
op("expand", lambda x: x.expand(2, 3, 4), [r(3, 1)], [r(2, 1, 4)], [r()])
op("slice", lambda x: x[:, 1:-1:2], [r(2, 7, 2)], [r(2, 2)], [quantized("q8_0", 2, 32)])
op("slice past the end", lambda x: x[..., -3:99], CUBE, [r(2, 2)])
op("select", lambda x: x.select(1, -2), CUBE)
op("flip", lambda x: x.flip(0, -1), CUBE, [r(1, 19)], EMPTY)
op("split", lambda x: torch.cat(x.split(3, -1)[::-1], -1), [r(2, 8)])
op("split sizes", lambda x: torch.cat(x.split([1, 0, 3])[::-1]), [r(4, 2)])
op("asStrided", lambda x: x.as_strided((2, 3), (1, 7), 2), CUBE)
op("asStrided overlapping", lambda x: x.as_strided((4, 3, 2), (2, 1, 3), 1), CUBE)
op("asStrided repeating", lambda x: x.as_strided((3, 4), (0, 2)), CUBE)
op("contiguous", lambda x: x.mT.contiguous(), CUBE, [r(9, 11, dtype=f16)])
op("named", lambda x: x.exp(), CUBE)
op("concat", lambda *parts: torch.cat(parts), [r(2, 3), r(1, 3)], [r(2)], [r(2, dtype=f16), r(3), integers(0, 9, 2)])
op("concat -2", lambda *parts: torch.cat(parts, -2), [r(2, 1, 3), r(2, 0, 3), r(2, 2, 3)])
op("concat itself", lambda x: torch.cat([x, x.exp(), x], 1), [r(2, 3)])
op("stack", lambda *parts: torch.stack(parts), [r(2, 3), r(2, 3)], [r(), r(), r()])
op("stack -1", lambda *parts: torch.stack(parts, -1), [r(2, 3), r(2, 3)])
op("tensor", lambda: torch.tensor([[1, 2.5], [-3, 4]]), [])
op("zeros", lambda: torch.zeros(2, 3), [])
op("ones", lambda: torch.ones(2, 3, dtype=i32), [])
op("full", lambda: torch.full((2, 3), 0.1, dtype=f16), [])
op("arange", lambda: torch.arange(5, dtype=i32), [])
op("arange down", lambda: torch.arange(2, -1, -0.75), [])

# Products

for a, b in [
    [(3, 5), (5, 4)], [(5,), (5,)], [(5,), (2, 5, 3)], [(2, 3, 5), (5,)], [(2, 3, 4), (2, 4, 2)], [(2, 3, 4), (4, 2)],
    [(3, 4), (2, 4, 2)], [(2, 1, 2, 3), (3, 3, 2)], [(2, 3, 2, 3), (2, 1, 3, 2)], [(2, 3, 2, 3), (1, 3, 3, 2)],
    [(7, 19), (19, 17)], [(1, 1), (1, 1)], [(3, 1), (1, 4)], [(2, 0), (0, 3)], [(0, 3), (3, 2)], [(2, 3), (3, 0)],
    [(0, 2, 3), (3, 2)],
]:  # fmt: skip
    op("matmul", torch.matmul, [r(*a), r(*b)])
op("matmul", torch.matmul, [r(2, 3, dtype=f64), r(3, 2, dtype=f64)])
for a, b in [(f16, f16), (f32, f16), (bf16, f32), (f32, bf16)]:
    op("matmul", lambda a, b: a.float() @ b.float(), [r(2, 3, 5, dtype=a), r(5, 3, dtype=b)])
op("matmul by its transpose", lambda x: x @ x.mT, CUBE)
op("linear", F.linear, [r(2, 3, 5), r(4, 5)], [r(2, 3, 5), r(4, 5), r(4)], [r(5), r(18, 5), r(18)])
for dtype in "q8_0", "q4_0":
    op("linear", F.linear, [eight_bit(2, 2, 64), quantized(dtype, 9, 64), r(9)], [eight_bit(32), quantized(dtype, 17, 32)])
    op("matmul", torch.matmul, [eight_bit(2, 32), quantized(dtype, 32, 32)])
    op("matmul transposed", lambda a, b: a @ b.mT, [quantized(dtype, 2, 3, 32), eight_bit(2, 2, 32)])


def conv1d(**options):
    return lambda *inputs: F.conv1d(*[x.float() for x in inputs], **options)


op("conv1d", conv1d(), [r(2, 3, 7), r(4, 3, 3)], [r(2, 5), r(3, 2, 2), r(3)], [r(2, 2, 3), r(2, 2, 3)], [r(2, 2, 3), r(3, 2, 1)])
op("conv1d", conv1d(), [r(2, 2, 5), r(3, 2, 2, dtype=f16)], [r(0, 2, 5), r(3, 2, 2)])
op("conv1d strided", conv1d(stride=3, padding=2), [r(2, 2, 11), r(3, 2, 4), r(3)])
op("conv1d dilated", conv1d(stride=2, padding=1, dilation=3), [r(2, 2, 11), r(3, 2, 3)])
op("conv1d grouped", conv1d(groups=2), [r(2, 4, 5), r(6, 2, 2), r(6)], [r(2, 2, 5), r(2, 1, 3)])
op("conv1d same", conv1d(padding="same"), [r(2, 2, 5), r(2, 2, 4)], [r(2, 2, 5), r(2, 2, 3)])

# Indexing by tensors


def batched(table, rows):
    """The index for `[batch, rows, width]` at `[batch, count]` or `[count]`."""
    return (rows.long(),) if table.dim() == 2 else (torch.arange(len(table))[:, None], rows.long())


def with_rows(table, rows, values):
    """One row at a time, since PyTorch leaves repeated indices undefined."""
    result = table.clone()
    values = values.expand(*table.shape[:-2], rows.shape[-1], table.shape[-1])
    for i in range(rows.shape[-1]):
        result[batched(table, rows[..., i : i + 1])] = values[..., i : i + 1, :].to(table.dtype)
    return result


REPEATED = indices([3, 1, 3, 0, 3])
PER_ITEM = indices([[2, 2, 0], [1, 0, 1]])
LOOKUPS = [[r(4, 3), REPEATED], [r(3, 9), PER_ITEM], [r(2, 3, 2), PER_ITEM], [r(2, 4, 2), REPEATED], [r(3, 2), indices([])], [r(3, 2), indices(1, i64)]]
op("getRows", lambda table, rows: table[batched(table, rows)], *LOOKUPS, [integers(0, 9, 4, 2), REPEATED])
op("getRows", lambda table, rows: table.float()[rows], *[[table, REPEATED] for table in (r(4, 3, dtype=f16), r(4, 3, dtype=bf16), quantized("q8_0", 4, 32), quantized("q4_0", 9, 32))])
UPDATES = [[r(4, 3), REPEATED, r(5, 3)], [r(2, 3, 2), PER_ITEM, r(2, 3, 2)], [r(2, 4, 2), REPEATED, r(2)], [r(3, 2), indices([]), r(0, 2)]]
op("withRows", with_rows, *UPDATES, [r(4, 3, dtype=f16), REPEATED, r(5, 3)])
op("withRowsAdded", lambda table, rows, values: table.index_put(batched(table, rows), values, accumulate=True), *UPDATES)
op("gather", lambda x, at: x.gather(1, at.long()), [r(2, 3, 4), integers(0, 3, 2, 5, 3)], [r(3, 4, dtype=f16), integers(0, 4, 3, 2, dtype=i64)])
op("gather 0", lambda x, at: x.gather(0, at.long()), [r(4), REPEATED], [integers(0, 9, 3, 3), PER_ITEM])

# Layers


def rope(x, positions, factors=1, base=10_000, dimensions=None, interleaved=False):
    """Each pair is a complex number, and is multiplied by one of length 1."""
    size = dimensions or x.shape[-1]
    angles = positions[..., None] * base ** (-torch.arange(0, size, 2, dtype=f64) / size) / factors
    part, rest = x.double()[..., :size], x.double()[..., size:]
    real, imaginary = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
    joined = torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)
    return torch.cat([joined, rest], -1).to(x.dtype)


def attention(q, k, v, mask=None, length=None, causal=False, scale=None):
    """`causal` aligns the queries with the last live keys, where PyTorch's own flag would align them with the first."""
    keys = torch.arange(k.shape[-2])
    live = torch.as_tensor(len(keys) if length is None else length)[..., None, None, None]
    visible = keys <= live - q.shape[-2] + torch.arange(q.shape[-2])[:, None] if causal else keys < live
    added = 0.0 if mask is None else torch.where(mask, 0.0, -inf) if mask.dtype == torch.bool else mask
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3])
    q, k, v = [x.float().expand(*batch, *x.shape[-3:]) for x in (q, k, v)]
    return F.scaled_dot_product_attention(q, k, v, torch.where(visible, added, -inf), scale=scale, enable_gqa=True)


op("rmsNorm", lambda x, *w: F.rms_norm(x, x.shape[-1:], *w, eps=1e-5), CUBE, [r(2, 19), r(19)], [r(0, 3)], [given([[0, 0], [1e-3, 2e-3]])])
op("layerNorm", lambda x, *w: F.layer_norm(x, x.shape[-1:], *w), CUBE, [r(2, 2, 9), r(9), r(9)], [r(0, 3)], [r(2, 3, dtype=f64)])
op("rmsNorm", once_rounded(lambda x, w: F.rms_norm(x, (5,), w, 1e-5)), [r(2, 5, dtype=f16, scale=300), r(5, dtype=f16)])
op("layerNorm", once_rounded(lambda x: F.layer_norm(x, (5,))), [r(2, 5, dtype=bf16)])
op("rmsNorm eps", lambda x: F.rms_norm(x, x.shape[-1:], eps=0.5), CUBE, [r(3, 1)])
op("layerNorm eps", lambda x: F.layer_norm(x, x.shape[-1:], eps=0.5), CUBE, [r(3, 1)])
ROTATED = [[r(2, 2, 3, 8), indices([0, 5, 17])], [r(2, 3, 6), positive(2, 3)], [r(2, 2, 6, dtype=f16), indices([[3], [9]])]]
op("rope", rope, *ROTATED, [r(2, 8), indices([1, 7]), positive(4)])
op("rope interleaved", lambda *inputs: rope(*inputs, base=500, interleaved=True), *ROTATED, [r(2, 8), indices([1, 7]), positive(4)])
op("rope partial", lambda *inputs: rope(*inputs, dimensions=4), ROTATED[1], [r(2, 7), indices([1, 7]), positive(2)])
op("rope partial, interleaved", lambda *inputs: rope(*inputs, dimensions=4, interleaved=True), ROTATED[1])
GROUPED = [r(2, 4, 2, 3), r(2, 2, 4, 3), r(2, 2, 4, 2)]
op("attention", attention, GROUPED, [r(2, 3, 4)] * 3, [r(2, 2, 1, 3), r(1, 4, 3), r(1, 4, 3)], [r(1, 2, 16), r(1, 19, 16, dtype=f16), r(1, 19, 8, dtype=f16)])
op("attention", attention, *[GROUPED + [mask] for mask in (r(2, 4), r(2, 1, 2, 4), booleans(4, 2, 4))], [r(2, 0, 3), r(2, 2, 3), r(2, 2, 3)])
op("attention scaled", lambda *inputs: attention(*inputs, scale=2), GROUPED)
op("attention causal", lambda *inputs: attention(*inputs, causal=True), GROUPED, [r(2, 9, 2)] * 3, [r(1, 3, 2), r(1, 2, 2), r(1, 2, 2)], GROUPED + [r(2, 4)])
op("attention of 3 keys", lambda *inputs: attention(*inputs, length=3), GROUPED)
op("attention with lengths", lambda q, k, v, n: attention(q, k, v, length=n), GROUPED + [indices([3, 0])])
op("attention with lengths, causal", lambda q, k, v, n: attention(q, k, v, length=n, causal=True), GROUPED + [indices([3, 4])], GROUPED + [indices(1)])


def cross_entropy(reduction):
    def function(logits, target):
        dense = target.is_floating_point()
        flat = target.reshape(-1, target.shape[-1]) if dense else target.long().flatten()
        losses = F.cross_entropy(logits.float().reshape(-1, logits.shape[-1]), flat, reduction=reduction)
        return losses.reshape(logits.shape[:-1]) if reduction == "none" else losses

    return function


LABELLED = [[r(5, 4), REPEATED], [r(2, 3, 4), PER_ITEM], [r(3, 4), positive(3, 4)], [r(4), indices(2, i64)]]
op("crossEntropy", cross_entropy("mean"), *LABELLED, [r(5, 4, scale=100), REPEATED], [r(5, 4, dtype=f16), REPEATED], [given([[1, -inf, 2]]), indices([2])])
op("crossEntropy sum", cross_entropy("sum"), *LABELLED)
op("crossEntropy none", cross_entropy("none"), *LABELLED)

# Gradients. The value of a `grad` case is a gradient, so the gradients recorded for it are second derivatives.


def gradient_of(function):
    return lambda x, *rest: torch.autograd.grad(weighted_sum(function(x, *rest)), x, create_graph=True)[0]


op("grad of arithmetic", gradient_of(lambda a, b: a**3 * b / (a * a + 1)), [r(2, 3), r(3)])
op("grad of activations", gradient_of(lambda x: x.tanh() + x.sigmoid() + F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh")), CUBE)
op("grad of a product", gradient_of(lambda a, b: (a @ b).sin()), [r(2, 3, 4), r(4, 2)])
op("grad of softmax", gradient_of(lambda x: x.softmax(-1) + x.log_softmax(1) + x.logsumexp(0)), CUBE)
op("grad of layerNorm", gradient_of(lambda x, w: F.layer_norm(x, (4,), w)), CUBE + [r(4)])
op("grad of rmsNorm", gradient_of(lambda x, w: F.rms_norm(x, (4,), w, 1e-5)), CUBE + [r(4)])
op("grad of rope", gradient_of(lambda x, p: rope(x, p).square()), ROTATED[1])
op("grad of conv1d", gradient_of(lambda x, w: F.conv1d(x, w, padding=1).square()), [r(2, 2, 4), r(2, 2, 3)])
op("grad of crossEntropy", gradient_of(cross_entropy("mean")), LABELLED[0])
op("stopGradient", lambda a, b: a * (a * b).detach(), [r(2, 3), r(3)])
op("customGradient", lambda a, b: (a * b).round().detach() + (a * b - (a * b).detach()), [r(2, 3, scale=3), r(2, 3)])

save()
