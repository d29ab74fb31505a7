"""What PyTorch computes for the variants of norms, RoPE and attention. See op_fixture.py."""

from math import inf

import torch
import torch.nn.functional as F
from torch import float16 as f16, float64 as f64
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from op_fixture import CUBE, given, gradient_of, indices, integers, once_rounded, op, positive, quantized, save
from op_fixture import normal as r

op("groupNorm", lambda x, *affine: F.group_norm(x, 2, *affine), [r(2, 6, 3, 2), r(6), r(6)], [r(3, 8)], [r(2, 4, 9), r(4)], [r(0, 4, 3)])
op("groupNorm", once_rounded(lambda x: F.group_norm(x, 2)), [r(2, 4, 5, dtype=f16)])
op("grad of groupNorm", gradient_of(lambda x, w: F.group_norm(x, 2, w)), [r(2, 4, 3), r(4)])
op("l2Normalize", lambda x: F.normalize(x, dim=-1), CUBE, [r(2, 19)], [r(0, 3)])
op("l2Normalize axis, eps", lambda x: F.normalize(x, dim=0, eps=0.5), CUBE, [given([[0, 0.1, 3], [0, 0.2, 4]])])
op("grad of l2Normalize", gradient_of(lambda x: F.normalize(x, dim=-1)), CUBE)


def turned(x, angles, magnitude=1, offset=0):
    end = offset + 2 * angles.shape[-1]
    pairs = torch.complex(*x.double()[..., offset:end].chunk(2, -1)) * torch.exp(1j * angles) * magnitude
    return torch.cat([x[..., :offset], pairs.real, pairs.imag, x[..., end:]], -1).float()


def frequencies(size):
    return 10_000 ** (-torch.arange(0, size, 2, dtype=f64) / size)


def yarn(x, positions):
    scaling = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=512)
    config = LlamaConfig(hidden_size=16, num_attention_heads=1, max_position_embeddings=2048, rope_scaling=scaling)
    speeds, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    return turned(x, positions[..., None] * speeds.double(), magnitude)


ROTATED = [r(2, 3, 16), indices([0, 5, 17])]
op("rope yarn", yarn, ROTATED)
op("rope scaled, offset", lambda x, p: turned(x, p[..., None] * 0.25 * frequencies(6), 1.5, 3), ROTATED)
op("rope coordinates", lambda x, p: turned(x, p[..., [0, 0, 2, 1]] * frequencies(8)), [r(2, 5, 8), integers(0, 9, 5, 3)], [r(2, 2, 8), positive(2, 1, 3)])


def attention(q, k, v, mask=0, softcap=None, sinks=None):
    k, v = [x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v)]
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
    if sinks is None:
        return scores.softmax(-1) @ v
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def slopes(heads):
    return build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]


def alibi(q, k, v):
    distance = torch.arange(k.shape[-2])[-q.shape[-2] :, None] - torch.arange(k.shape[-2])
    return attention(q, k, v, torch.where(distance < 0, -inf, -distance * slopes(q.shape[-3])[:, None, None]))


def scaled_mask(q, k, v, mask, scales):
    return attention(q, k, v, torch.where(mask == -inf, -inf, mask.nan_to_num(neginf=0) * scales[:, None, None]))


def windowed(q, k, v, causal, length=None):
    length = k.shape[-2] if length is None else length
    keys = torch.arange(k.shape[-2])
    distance = torch.arange(q.shape[-2])[:, None] + (length - q.shape[-2] if causal else 0) - keys
    visible = (distance.abs() < 3) & (keys < length) & ((distance >= 0) | (not causal))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=True)


FEW = [r(2, 4, 2, 3), r(2, 2, 4, 3), r(2, 2, 4, 2)]
MANY = [r(2, 4, 6, 2), r(2, 2, 7, 2), r(2, 2, 7, 2)]
# Enough queries for the fused backward pass.
FUSED = [r(2, 2, 10, 3), r(2, 1, 11, 3), r(2, 1, 11, 2)]
op("attention softcap", lambda q, k, v, mask: attention(q, k, v, mask, softcap=1.5), FEW + [r(2, 4)], MANY + [r(7)])
op("attention sinks", lambda q, k, v, sinks: attention(q, k, v, sinks=sinks), FEW + [r(4)], MANY + [r(4, scale=3)], FUSED + [r(2)])
op("attention maskScales", scaled_mask, FEW + [given([[1, -inf, 2, 0], [0, -1, 3, -inf]]), positive(4)], MANY + [r(6, 7), positive(4)])
op("attention with ALiBi", alibi, FEW, MANY, FUSED)
op("attention window, causal", lambda q, k, v: windowed(q, k, v, True), FEW, MANY, FUSED)
op("attention window", lambda q, k, v: windowed(q, k, v, False), FEW, MANY, FUSED)
op("attention window, length", lambda q, k, v: windowed(q, k, v, False, k.shape[-2] - 2), MANY, FUSED)
op("alibiSlopes", lambda x: x * slopes(x.shape[-1]), [r(2, 1)], [r(2, 8)], [r(2, 12)])
op("attention of a quantised cache", attention, [r(2, 2, 1, 64), quantized("q8_0", 2, 1, 5, 64), quantized("q4_0", 2, 1, 5, 32)], [r(2, 5, 32), quantized("q4_0", 1, 70, 32), quantized("q8_0", 1, 70, 32)])
op("grad of attention with sinks", gradient_of(lambda q, k, v, sinks: attention(q, k, v, softcap=2, sinks=sinks)), FEW + [r(4)], FUSED + [r(2)])
op("batchNorm", lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True), [r(2, 3, 4), r(3), r(3)])
RUNNING = torch.arange(3.0), torch.arange(3.0) + 0.5
op("batchNorm, running", lambda x, *affine: F.batch_norm(x, *(each.to(x.dtype) for each in RUNNING), *affine), [r(2, 3, 2, 2), r(3), r(3)], [r(4, 3)])

save()
