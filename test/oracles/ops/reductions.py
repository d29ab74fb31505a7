"""What PyTorch computes for the reductions family. See op_fixture.py."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float64 as f64

from op_fixture import CUBE, booleans, given, integers, once_rounded, op, save, ties
from op_fixture import normal as r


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

save()
