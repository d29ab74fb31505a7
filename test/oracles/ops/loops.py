"""What PyTorch computes for the loops family, each as a plain Python loop. See op_fixture.py."""

import torch

from op_fixture import f16, f64, gradient_of, indices, once_rounded, op, save
from op_fixture import normal as r


def scan(body, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[t] = body(carry, xs[t])
    return carry, torch.stack(ys)


def joined(*tensors):
    return torch.cat([x.flatten() for x in tensors])


def rnn(xs, h, w, reverse=False):
    return joined(*scan(lambda h, x: ((h @ w + x).tanh(), (h * x).sum(-1)), h, xs, reverse))


def lstm(xs, w, u, b):
    def step(state, x):
        h, c = state
        i, f, g, o = (x @ w.T + h @ u.T + b).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    (_, c), ys = scan(step, (torch.zeros(2, 3), torch.zeros(2, 3)), xs)
    return joined(c, ys)


def nested(xs, h, w):
    def row(h, x):
        last, ys = scan(lambda a, y: ((a * w + y * h).sin(), a * y), h.cos(), x, True)
        return last + h, ys

    return joined(*scan(row, h, xs))


def swapping(xs, a, b):
    (a, b), ys = scan(lambda ab, x: ((ab[1], ab[0] * x), ab[0]), (a, b), xs)
    return joined(a, b, ys)


def filling(xs, rows, table):
    memory = torch.zeros(5, 3)
    for x, row in zip(xs, rows.long()):
        memory = memory.index_put((row[None],), (memory[0] + x * table[row]).tanh()[None])
    return memory


def softmaxes(xs, h):
    return joined(*scan(lambda h, x: (torch.nn.functional.softplus(h * x), (h + x).logsumexp(-1)), h, xs))


def descent(xs, w):
    def step(w, x):
        (slope,) = torch.autograd.grad((w * x).sin().sum(), w, create_graph=True)
        return w - 0.5 * slope, slope

    return scan(step, w, xs)[0]


def power(h, w):
    for _ in range(4):
        h = (h @ w).tanh()
    return h


RNN = [r(5, 2, 3), r(2, 3), r(3, 3)]
NESTED = [r(3, 4, 2), r(2), r(2)]
op("scan", rnn, RNN, [r(1, 2, 3), r(2, 3), r(3, 3)], [r(4, 1, 3, dtype=f64), r(1, 3, dtype=f64), r(3, 3, dtype=f64)])
op("scan in reverse", lambda *args: rnn(*args, reverse=True), RNN)
op("scan of an LSTM", lstm, [r(6, 2, 4), r(12, 4), r(12, 3), r(12)])
op("scan in a scan", nested, NESTED, [r(3, 1, 2), r(2), r(2)])
op("scan that swaps its carries", swapping, [r(5, 3), r(3), r(3)])
op("scan that fills a buffer", filling, [r(6, 3), indices([0, 3, 0, 4, 3, 1]), r(5, 3)])
op("scan with a gradient in its body", descent, [r(4, 3), r(3)])
op("scan without a sequence", power, [r(2, 3), r(3, 3)])
op("scan of a broadcast sequence", lambda x, h, w: rnn(x.expand(4, 2, 3), h, w), [r(3), r(2, 3), r(3, 3)])
op("scan of 16-bit items", once_rounded(lambda xs: xs.cumsum(0)), [r(5, 3, dtype=f16)])
op("scan with a checkpoint in its body", rnn, RNN)
op("scan in a checkpoint", softmaxes, [r(4, 2, 3), r(2, 3)])
op("scan in a checkpoint in a scan", nested, NESTED)
op("grad of a scan", gradient_of(rnn), RNN)
op("grad of a scan in a scan", gradient_of(nested), NESTED)
op("grad of a scan with custom gradients", gradient_of(softmaxes), [r(4, 2, 3), r(2, 3)])
op("checkpoint with nested results", lambda a, b: joined((a * b).sin(), (a * b).softmax(-1)), [r(2, 3), r(3)])

save()
