"""What PyTorch computes for experts, recurrences and triangular systems. See op_fixture.py."""

from functools import partial

import torch
from torch import float16 as f16, float64 as f64

from op_fixture import eight_bit, gradient_of, integers, op, quantized, save
from op_fixture import normal as r


def expert_linear(x, experts, ids):
    return (experts.to(x.dtype)[ids.long()] @ x.unsqueeze(-1)).squeeze(-1)


for x, experts, ids in [
    [(5, 1, 7), (3, 8, 7), (5, 2)], [(5, 2, 7), (3, 5, 7), (5, 2)], [(2, 9, 3), (2, 17, 3), (2, 9)], [(4,), (3, 2, 4), ()],
    [(2, 4), (3, 2, 4), (3, 1)], [(2, 3, 4), (3, 2, 4), (3,)], [(0, 4), (3, 2, 4), (0,)], [(2, 0), (3, 2, 0), (2,)],
]:  # fmt: skip
    op("expertLinear", expert_linear, [r(*x), r(*experts), integers(0, experts[0], *ids)])
op("expertLinear", expert_linear, [r(4, 5), r(2, 8, 5, dtype=f16), integers(0, 2, 4, dtype=torch.int64)])
op("expertLinear", expert_linear, [r(4, 5, dtype=f64), r(2, 3, 5, dtype=f64), integers(0, 2, 4)])
for dtype in "q8_0", "q4_0":
    op("expertLinear", expert_linear, [eight_bit(3, 1, 32), quantized(dtype, 3, 8, 32), integers(0, 3, 3, 2)])
op("grad of expertLinear", gradient_of(lambda *inputs: expert_linear(*inputs).square()), [r(3, 1, 4), r(3, 2, 4), integers(0, 3, 3, 2)])


def loop(step, state, *sequences):
    """Gives the outputs and the final state as one vector. The state is [batch, heads, values, keys]."""
    outputs = []
    for token in range(sequences[0].shape[1]):
        output, state = step(state, *[each[:, token] for each in sequences])
        outputs.append(output)
    return torch.cat([torch.stack(outputs, 1).flatten() if outputs else torch.zeros(0), state.flatten()])


outer = partial(torch.einsum, "bhv,bhk->bhvk")
times = partial(torch.einsum, "bhvk,bhk->bhv")


def ungrouped(x, values):
    return x.repeat_interleave(values.shape[2] // x.shape[2], 2)


def gated_linear_attention(q, k, v, decay, state=None):
    def step(state, q, k, v, decay):
        state = state * decay[:, :, None] + outer(v, k)
        return times(state, q), state

    if state is None:
        state = torch.zeros(v.shape[0], *v.shape[2:], k.shape[3])
    return loop(step, state, ungrouped(q, v), ungrouped(k, v), v, decay)


def gated_delta_rule(q, k, v, decay, state, beta):
    def step(state, q, k, v, decay, beta):
        state = state * decay[:, :, None]
        state = state + outer(beta[..., None] * (v - times(state, k)), k)
        return times(state, q), state

    return loop(step, state, ungrouped(q, v), ungrouped(k, v), v, decay, beta)


def rwkv6(q, k, v, decay, state, bonus):
    def step(state, q, k, v, decay):
        return times(state + outer(v, k) * bonus[:, None], q), state * decay[:, :, None] + outer(v, k)

    return loop(step, state, q, k, v, decay)


def rwkv7(q, k, v, decay, state, a, b):
    def step(state, q, k, v, decay, a, b):
        state = state @ (torch.diag_embed(decay) + outer(a, b)) + outer(v, k)
        return times(state, q), state

    return loop(step, state, q, k, v, decay, a, b)


def selective_scan(x, dt, a, b, c, state):
    def step(state, x, dt, b, c):
        state = state * torch.exp(dt[..., None] * a)[:, :, None] + outer(x, dt[..., None] * b)
        return times(state, c), state

    return loop(step, state, x, dt, ungrouped(b, x), ungrouped(c, x))


def operands(tokens=3, key_heads=2, heads=2, decays=4):
    keys = r(2, tokens, key_heads, 4, scale=0.5)
    return [keys, keys, r(2, tokens, heads, 3), r(2, tokens, heads, decays, scale=0.5), r(2, heads, 3, 4)]


op("gatedLinearAttention", gated_linear_attention, operands(), operands(1, 2, 4, 1), operands(2)[:4], operands(0))
op("gatedDeltaRule", gated_delta_rule, [*operands(), r(2, 3, 2)], [*operands(2, 2, 4, 1), r(2, 2, 4)])
op("rwkv6", rwkv6, [*operands(), r(2, 4)])
op("rwkv7", rwkv7, [*operands(), r(2, 3, 2, 4), r(2, 3, 2, 4)])
for states in 1, 3:
    op("selectiveScan", selective_scan, [r(2, 3, 4, 2), r(2, 3, 4, scale=0.5), r(4, states), r(2, 3, 2, 3), r(2, 3, 2, 3), r(2, 4, 2, 3)])
op("grad of gatedLinearAttention", gradient_of(lambda *inputs: gated_linear_attention(*inputs).square()), operands(2))
op("grad of gatedDeltaRule", gradient_of(lambda *inputs: gated_delta_rule(*inputs).square()), [*operands(2, 1, 2, 1), r(2, 2, 2)])
op("grad of rwkv6", gradient_of(lambda *inputs: rwkv6(*inputs).square()), [*operands(2), r(2, 4)])
op("grad of rwkv7", gradient_of(lambda *inputs: rwkv7(*inputs).square()), [*operands(1), r(2, 1, 2, 4), r(2, 1, 2, 4)])
mamba = [r(1, 2, 4, 1), r(1, 2, 4, scale=0.5), r(4, 3), r(1, 2, 2, 3), r(1, 2, 2, 3), r(1, 4, 1, 3)]
op("grad of selectiveScan", gradient_of(lambda *inputs: selective_scan(*inputs).square()), mamba)


def dominant(*shape):
    """A full matrix, whose triangles are well conditioned."""
    return lambda rng: r(*shape, scale=0.4)(rng) + 2 * torch.eye(shape[-1])


solve = torch.linalg.solve_triangular
op("solveTriangular", partial(solve, upper=False), [dominant(2, 7, 7), r(2, 7, 3)], [dominant(2, 1, 3, 3), r(2, 3, 1)])
op("solveTriangular", partial(solve, upper=False), [dominant(1, 1), r(2, 1, 2)], [dominant(0, 0), r(0, 2)], [dominant(3, 3), r(3, 0)])
op("solveTriangular upper", partial(solve, upper=True), [dominant(2, 5, 5), r(2, 5, 3)])
op("solveTriangular right", partial(solve, upper=False, left=False), [dominant(2, 5, 5), r(2, 3, 5)])
op("grad of solveTriangular", gradient_of(lambda a, b: solve(a, b, upper=True).square()), [dominant(2, 3, 3), r(2, 3, 2)])
op("solveTriangular unit", partial(solve, upper=True, left=False, unitriangular=True), [dominant(2, 4, 4), r(2, 3, 4)])

save()
