"""What PyTorch computes for einsum. A case's name holds its equation. See op_fixture.py."""

import torch
from torch import float16 as f16, float64 as f64

from op_fixture import eight_bit, integers, op, quantized, save
from op_fixture import normal as r


def einsum(equation, *cases):
    op(f"einsum {equation}", lambda *operands: torch.einsum(equation, *operands), *[[r(*shape) for shape in case] for case in cases])


einsum("", [()])
einsum("ji", [(2, 3)])
einsum("bA", [(2, 3)])
einsum("ii", [(3, 3)], [(1, 1)], [(0, 0)])
einsum("iji->ji", [(3, 2, 3)])
einsum("...ii->...i", [(2, 3, 3)], [(3, 3)])
einsum("...i->i", [(2, 2, 3)])
einsum("i...j", [(2, 3, 4)])
einsum("i,i", [(19,), (19,)], [(1,), (3,)], [(0,), (0,)], [(0,), (1,)])
einsum(",i", [(), (3,)])
einsum("i,j->ji", [(2,), (3,)])
einsum("ij,ji->ij", [(2, 3), (3, 2)], [(2, 1), (3, 1)])
einsum("ij,j", [(3, 9), (9,)])
einsum("ij, jk -> ik", [(3, 9), (9, 4)], [(3, 1), (5, 4)], [(3, 0), (0, 2)], [(0, 2), (2, 3)], [(1, 3), (3, 1)])
einsum("ij,jk->ki", [(3, 5), (5, 4)])
einsum("ij,kl->ik", [(2, 3), (4, 2)])
einsum("bi,bi->b", [(3, 9), (3, 9)])
einsum("iij,jkk->ik", [(2, 2, 3), (3, 2, 2)])
einsum("bqhd,bkhd->bhqk", [(2, 3, 2, 4), (2, 2, 2, 4)], [(2, 3, 2, 4), (1, 2, 1, 4)])
einsum("abcd,dceb->ea", [(2, 3, 2, 2), (2, 2, 3, 3)])
einsum("...ij,...jk", [(2, 1, 2, 3), (3, 3, 2)], [(2, 3), (2, 3, 2)])
einsum("i...,...i->...", [(3, 2, 1), (4, 3)])
einsum("bn,anm,bm->ba", [(2, 3), (4, 3, 2), (2, 2)])
einsum("i,i,i", [(3,), (3,), (3,)])
einsum("ab,cd,bc,de->ae", [(2, 3), (4, 2), (3, 4), (2, 3)])
einsum("ab,cd,ef,bc,de,fg,ga", [(2, 3), (2, 2), (3, 2), (3, 2), (2, 3), (2, 2), (2, 2)])
op("einsum ij,jk", lambda a, b: a @ b, [r(2, 3, dtype=f64), r(3, 2, dtype=f64)], [integers(-9, 9, 2, 3), integers(-9, 9, 3, 4)])
op("einsum ij,jk", lambda a, b: a.float() @ b.float(), [r(2, 3, dtype=f16), r(3, 2, dtype=f16)], [integers(-9, 9, 2, 3), r(3, 2)])
op("einsum oi,bi->bo", lambda w, x: x @ w.T, [quantized("q8_0", 3, 32), eight_bit(2, 32)])

save()
