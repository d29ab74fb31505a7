import { checkpoint, concat, grad, scan, type Tensor, zeros } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

const joined = (...tensors: Tensor[]) =>
  concat(
    tensors.map((x) => x.flatten()),
    0,
  );
const same = <T>(value: T) => value;

const rnn = (xs: Tensor, first: Tensor, w: Tensor, reverse = false, wrap = same) => {
  const step = (h: Tensor, x: Tensor) => [h.matmul(w).add(x).tanh(), h.mul(x).sum(-1)] as const;
  return joined(...scan(wrap(step), first, xs, { reverse }));
};

const nested = (xs: Tensor, first: Tensor, w: Tensor, wrap = same) => {
  const row = (h: Tensor, x: Tensor) => {
    const [last, ys] = scan((a, y) => [a.mul(w).add(y.mul(h)).sin(), a.mul(y)], h.cos(), x, { reverse: true });
    return [last.add(h), ys] as const;
  };
  return joined(...scan(wrap(row), first, xs));
};

const softmaxes = (xs: Tensor, first: Tensor) =>
  joined(...scan((h, x) => [h.mul(x).softplus(), h.add(x).logsumexp(-1)], first, xs));

export const CASES: Record<string, Case> = {
  scan: (xs, h, w) => rnn(xs, h, w),
  "scan in reverse": (xs, h, w) => rnn(xs, h, w, true),
  "scan of an LSTM": (xs, w, u, b) => {
    const [last, ys] = scan(
      (state, x) => {
        const [i, f, g, o] = x.linear(w).add(state.h.linear(u)).add(b).split(3, -1);
        const c = f.sigmoid().mul(state.c).add(i.sigmoid().mul(g.tanh()));
        const h = o.sigmoid().mul(c.tanh());
        return [{ c, h }, h];
      },
      { h: zeros([2, 3]), c: zeros([2, 3]) },
      xs,
    );
    return joined(last.c, ys);
  },
  "scan in a scan": (xs, h, w) => nested(xs, h, w),
  "scan that swaps its carries": (xs, ...first) => {
    const [last, ys] = scan(([a, b], x) => [[b, a.mul(x)], a], first, xs);
    return joined(...last, ys);
  },
  "scan that fills a buffer": (xs, rows, table) =>
    scan(
      (memory, { x, row }) => {
        const value = memory
          .select(0, 0)
          .add(x.mul(table.getRows(row)))
          .tanh();
        return [memory.withRows(row.unsqueeze(0), value), null];
      },
      zeros([5, 3]),
      { x: xs, row: rows },
    )[0],
  "scan with a gradient in its body": (xs, first) =>
    scan((w, x) => [w.sub(grad(w.mul(x).sin().sum(), w).mul(0.5)), null], first, xs)[0],
  "scan without a sequence": (first, w) => scan((h) => [h.matmul(w).tanh(), null], first, null, { length: 4 })[0],
  "scan of a broadcast sequence": (x, h, w) => rnn(x.expand([4, 2, 3]), h, w),
  "scan of 16-bit items": (xs) => scan((sum, x) => [sum.add(x), sum.add(x).to("f16")], zeros([3]), xs)[1],
  "scan with a checkpoint in its body": (xs, h, w) => rnn(xs, h, w, false, checkpoint),
  "scan in a checkpoint": checkpoint(softmaxes),
  "scan in a checkpoint in a scan": (xs, h, w) => nested(xs, h, w, checkpoint),
  "grad of a scan": gradientOf((xs, h, w) => rnn(xs, h, w)),
  "grad of a scan in a scan": gradientOf((xs, h, w) => nested(xs, h, w)),
  "grad of a scan with custom gradients": gradientOf(softmaxes),
  "checkpoint with nested results": (a, b) => {
    const block = checkpoint((x: Tensor) => ({ sines: x.mul(b).sin(), rest: [x.exp(), x.mul(b).softmax()] }));
    const { sines, rest } = block(a);
    return joined(sines, rest[1]);
  },
};
