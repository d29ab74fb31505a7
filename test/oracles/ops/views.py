"""What PyTorch computes for the views family. See op_fixture.py."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, int32 as i32

from op_fixture import CUBE, EMPTY, booleans, given, integers, op, quantized, save
from op_fixture import normal as r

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

MATRICES = [CUBE, [r(5, 2)], [r(2, 9, dtype=f16)], [integers(0, 9, 3, 3)], [booleans(3, 4)], EMPTY]
op("repeat", lambda x: x.repeat(2, 1, 3), *MATRICES, [r()], [r(1, 2, 1)])
op("repeat none", lambda x: x.repeat(0, 2), [r(2, 3)])
op("roll", lambda x: x.roll(5), *MATRICES, [r()])
op("roll -1 and 0", lambda x: x.roll((-1, 7), (-1, 0)), *MATRICES)
op("pad", lambda x: F.pad(x, (1, 2, 3, 0)), *MATRICES)
op("pad and crop", lambda x: F.pad(x, (-1, 2, 1, -2), value=1.5), CUBE, [r(2, 1)])
for mode in "reflect", "replicate", "circular":
    op("pad " + mode, lambda x: F.pad(x, (3, 1, 0, 2), mode), CUBE, [r(2, 2, 4, 9)], [r(1, 3, 4, dtype=f16)])
for name in "tril", "triu":
    op(name, getattr(torch, name), *MATRICES)
    op(name, getattr(torch, name), [given([[nan, inf], [-inf, nan]])], edge=True)
op("tril -1", lambda x: x.tril(-1), *MATRICES)
op("triu 2", lambda x: x.triu(2), *MATRICES)
for name, diagonal in {"diag": 0, "diag 1": 1, "diag -4": -4}.items():
    op(name, lambda x: x.diag(diagonal), [r(3)], [r(0)], [r(3, 5)], [r(6, 2)], [integers(0, 9, 2)])
op("sliceScatter", lambda x, y: x.slice_scatter(y.to(x.dtype).expand_as(x[:, 1:-1:2]), 1, 1, -1, 2), [r(2, 7, 2), r(2, 3, 2)], [r(2, 7), r(3)], [r(2, 4, dtype=f16), r(2, 1)], [r(2, 2), r(2, 0)])
op("asStridedScatter", lambda x, y: x.flatten().index_put((2 + torch.arange(2)[:, None] + 7 * torch.arange(3),), y).view_as(x), CUBE + [r(2, 3)])

save()
