"""What PyTorch computes for the layers family. See op_fixture.py."""

from math import inf

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float64 as f64, int64 as i64

from op_fixture import CUBE, PER_ITEM, REPEATED, booleans, given, gradient_of, indices, once_rounded, op, positive, save
from op_fixture import normal as r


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
op("grad of layerNorm", gradient_of(lambda x, w: F.layer_norm(x, (4,), w)), CUBE + [r(4)])
op("grad of rmsNorm", gradient_of(lambda x, w: F.rms_norm(x, (4,), w, 1e-5)), CUBE + [r(4)])
op("grad of rope", gradient_of(lambda x, p: rope(x, p).square()), ROTATED[1])
op("grad of crossEntropy", gradient_of(cross_entropy("mean")), LABELLED[0])

save()
