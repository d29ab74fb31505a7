"""What PyTorch computes for the products family. See op_fixture.py."""

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float32 as f32, float64 as f64

from op_fixture import CUBE, eight_bit, gradient_of, op, quantized, save
from op_fixture import normal as r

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
op("grad of conv1d", gradient_of(lambda x, w: F.conv1d(x, w, padding=1).square()), [r(2, 2, 4), r(2, 2, 3)])

save()
