"""What PyTorch computes for the numerics family: products, statistics, logarithms and angles. See op_fixture.py."""

from math import inf, nan

import torch
from torch import float16 as f16, float64 as f64

from op_fixture import CUBE, binary, booleans, given, gradient_of, indices, integers, once_rounded, op, positive, save, ties, unary
from op_fixture import normal as r

ZEROS = [given([[2, 3, -4], [2, 0, -4], [0, 3, 0], [0, 0, 0]])]
SPECIALS = [given([[1, nan, 2], [inf, 1, 2], [-inf, 0, 2], [0, -0.0, 0]])]
ROWS = [CUBE, [r(2, 37)], [r(3, 1)], [r(0, 3)], [r(2, 3, dtype=f64)], ZEROS]

op("prod", torch.prod, CUBE, [r()], [r(0)], [given([2, 0, 5])])
op("prod -1", lambda x: x.prod(-1), *ROWS, [r(2, 0)])
op("prod -1", lambda x: x.prod(-1), SPECIALS, edge=True)
op("prod -1", once_rounded(lambda x: x.prod(-1)), [r(2, 9, dtype=f16)])
op("prod -1", lambda x: x.prod(-1).int(), [integers(-9, 9, 2, 5)], [booleans(5, 2)], [indices([987654321, 123456789, 555555555])])
op("prod 0 kept", lambda x: x.prod(0, keepdim=True), CUBE, ZEROS)
op("grad of prod", gradient_of(lambda x: x.prod(-1)), CUBE, ZEROS)

op("std", torch.std, CUBE, [given([1000.5, 1001.5, 999, 1003])], [given([3, 3, 3])], [r(5, dtype=f64)])
op("std", once_rounded(torch.std), [r(9, dtype=f16, scale=1000)])
op("std", torch.std, [r(1)], edge=True)
op("std 1 kept, uncorrected", lambda x: x.std(1, correction=0, keepdim=True), CUBE, [r(2, 1, 3)], ZEROS)

op("norm", torch.norm, CUBE, [r()], [r(0)], [given([0, 0])])
op("norm", once_rounded(torch.norm), [r(9, dtype=f16, scale=1000)])
op("norm 2 over 0 and 2 kept", lambda x: x.norm(2, (0, 2), True), CUBE)
for name, p in {"0": 0, "1": 1, "2": 2, "3": 3, "0.5": 0.5, "-1": -1, "Infinity": inf, "-Infinity": -inf}.items():
    op(f"norm {name}", lambda x: torch.linalg.vector_norm(x, p, -1), [r(2, 19)], [r(2, 3, dtype=f64)], ZEROS, [ties(3, 5)])
    op(f"norm {name}", lambda x: torch.linalg.vector_norm(x, p, -1), SPECIALS, edge=True)
for p in 2, 3:
    op(f"grad of norm {p}", gradient_of(lambda x: x.norm(p, -1)), CUBE, [given([[2, 0, -4]])])

for name in "any", "all":
    function = getattr(torch, name)
    op(name, function, [booleans(2, 3)], [r(0)], [given(0)], [given([1e-30, 0.5])], [given([0, 0])])
    op(name + " -1", lambda x: function(x, -1), [booleans(19, 2)], [r(2, 0)], [indices([[0, 256], [0, 0], [-1, 1]])], ZEROS, SPECIALS)
    op(name + " 0 kept", lambda x: function(x, 0, True), [booleans(2, 19)])

for name in "log2", "log10":
    unary(name, getattr(torch, name), positive)
binary("atan2", torch.atan2)
op("atan2", torch.atan2, [given([0, 0, 1]), given([0, -1, 0])], [r(3, dtype=f64), r(3, dtype=f64)], [integers(-3, 3, 5), integers(-3, 3, 5)])

save()
