"""What PyTorch computes for the elementwise family. See op_fixture.py."""

from math import inf

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float32 as f32, float64 as f64, int8 as i8, int16 as i16, int32 as i32, int64 as i64

from op_fixture import FEW, SPECIAL, SPECIAL_PAIRS, binary, booleans, given, gradient_of, indices, integers, op, positive, quantized, save, ties, unary
from op_fixture import normal as r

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
for exponent in (-2, -1, 0.5, 1, 4):
    op(f"pow {exponent}", lambda x: x**exponent, [given([0.25, 1.5, 3, 7.1])], [given([0.3, 1.7, 5], f16)])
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

for name, function in dict(elu=F.elu, softplus=F.softplus, hardsigmoid=F.hardsigmoid, hardswish=F.hardswish, leakyRelu=F.leaky_relu).items():
    unary(name, function)
    op(name, function, [r(3, 9, scale=4)], [given([-3, 0, 3, -90, 90])])
op("elu 0.3", lambda x: F.elu(x, 0.3), [r(3, 5)])
op("leakyRelu 2", lambda x: F.leaky_relu(x, 2), [r(3, 5)])
op("grad of elu, softplus and hardswish", gradient_of(lambda x: F.elu(x) + F.softplus(x) + F.hardswish(x)), [r(3, 9, scale=4)], [given([-200, 200])])
op("isNaN", torch.isnan, [given(SPECIAL)], [given(FEW, f16)], [integers(-3, 3, 2, 3)], [booleans(3)])
op("isFinite", torch.isfinite, [given(SPECIAL)], [given(FEW + [65504], f16)], [given([1e300, inf], f64)], [indices([-(2**31), 0, 7])], [booleans(3)])
DIVISIONS = [[integers(-20, 20, 3, 7), indices([-7, -3, -1, 1, 2, 3, 5])], [indices([2**31 - 1, 1 - 2**31]), indices([3, 10])], [integers(0, 2**40, 5, dtype=i64), integers(1, 9, 5)]]
for name, function in dict(floorDivide=torch.floor_divide, remainder=torch.remainder).items():
    op(name, function, *DIVISIONS)
    op(name, function, SPECIAL_PAIRS, [given([1, -1, 6]), given([0.1, 0.1, -0.3])], edge=True)
op("floorDivide", lambda a, b: torch.div(a, b, rounding_mode="floor"), [r(2, 3, 4, scale=5), r(3, 1)])
op("remainder", torch.remainder, [r(2, 3, 4, scale=5), positive(3, 1)])

save()
