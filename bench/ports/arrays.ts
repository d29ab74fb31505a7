// Work on arrays that is no part of a network.
import { integers, normal, type Port, port, typed } from "./port.js";

const MILLION = [1024, 1024];

export const ARRAY_PORTS: readonly Port[] = [
  port({
    name: "f64 matmul, 512 x 512 x 512",
    inputs: { a: typed("f64", normal([512, 512])), b: typed("f64", normal([512, 512])) },
    ours: ({ a, b }) => a.matmul(b),
    pytorch: "a @ b",
  }),
  port({
    name: "f64 softmax and variance, 1024 x 1024",
    inputs: { x: typed("f64", normal(MILLION)) },
    ours: ({ x }) => [x.softmax(), x.var(1)],
    pytorch: "x.softmax(-1), x.var(1)",
  }),
  port({
    name: "remainder, 1M of i32",
    inputs: { a: integers(MILLION, -1e6, 1e6), b: integers(MILLION, 1, 1000) },
    ours: ({ a, b }) => a.remainder(b),
    pytorch: "a.remainder(b)",
  }),
  port({
    name: "remainder, 1M of f32",
    inputs: { x: normal(MILLION, 100) },
    ours: ({ x }) => x.remainder(2 * Math.PI),
    pytorch: "x.remainder(2 * torch.pi)",
  }),
  port({
    name: "i64 arithmetic, 1M",
    inputs: { a: integers(MILLION, -1e7, 1e7, "i64"), b: integers(MILLION, -1e7, 1e7, "i64") },
    ours: ({ a, b }) => a.mul(b).add(a),
    pytorch: "a * b + a",
  }),
  port({
    name: "cumsum, 1024 x 1024",
    inputs: { x: normal(MILLION) },
    ours: ({ x }) => x.cumsum(1),
    pytorch: "x.cumsum(1)",
  }),
  port({
    name: "sort, 256 x 1024",
    inputs: { x: normal([256, 1024]) },
    ours: ({ x }) => Object.values(x.sort()),
    pytorch: "x.sort(stable=True)",
  }),
  port({
    name: "sort, one row of 500,000",
    inputs: { x: normal([500_000]) },
    ours: ({ x }) => Object.values(x.sort()),
    pytorch: "x.sort(stable=True)",
  }),
  port({
    name: "topk, 50 of 32,000 in 32 rows",
    inputs: { x: normal([32, 32_000]) },
    ours: ({ x }) => Object.values(x.topk(50)),
    pytorch: "x.topk(50)",
  }),
  port({
    name: "to q8_0, 1024 x 1024",
    inputs: { x: normal(MILLION) },
    ours: ({ x }) => x.to("q8_0"),
    pytorch: `
      blocks = x.view(-1, 32)
      scales = blocks.abs().amax(1, keepdim=True) / 127
      (blocks * scales.reciprocal()).round_().to(torch.int8), scales.half()`,
    decode: "results[0] * results[1].float()",
    // A few quants round the other way. Quantising itself errs by five times this.
    tolerance: 1e-3,
  }),
];
