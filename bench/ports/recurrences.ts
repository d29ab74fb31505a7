// The linear recurrences, against transformers' code for them where it has some, and triangular systems.
import { gatedDeltaRule, gatedLinearAttention, rwkv7, selectiveScan, solveTriangular } from "ggml-ts";
import { normal, type Operand, type Port, port, trained, uniform } from "./port.js";

type Role = (operand: Operand) => Operand;
const fixed: Role = (operand) => operand;

/** With Qwen3-Next's head size. */
function deltaRule(name: string, tokens: number, heads: number, role: Role): Port {
  const [perHead, size] = [[1, tokens, heads], 128];
  const call = (form: string): string =>
    `modeling("qwen3_next").torch_${form}_gated_delta_rule(q, k, v, g, beta, initial_state=state.mT, output_final_state=True)`;
  return port({
    name,
    inputs: {
      q: role(normal([...perHead, size])),
      k: role(normal([...perHead, size], size ** -0.5)),
      v: role(normal([...perHead, size])),
      g: role(uniform(perHead, -0.1, 0)),
      beta: role(uniform(perHead, 0, 1)),
      state: normal([1, heads, size, size]),
    },
    ours({ q, k, v, g, beta, state }) {
      const decay = g.exp().unsqueeze(-1);
      const result = gatedDeltaRule({ queries: q.mul(size ** -0.5), keys: k, values: v, decay, beta, state });
      return [result.output, result.state];
    },
    pytorch: call(tokens === 1 ? "recurrent" : "chunk"),
    decode: "results[0], results[1].mT",
  });
}

/** With the sizes of Mamba-2 130M. */
function mamba2(name: string, tokens: number, role: Role): Port {
  const call = (chunk: number): string => `modeling("mamba2").mamba2_chunk_scan(x, dt, a, b, c, ${chunk})`;
  return port({
    name,
    inputs: {
      x: role(normal([1, tokens, 24, 64])),
      dt: role(uniform([1, tokens, 24], 0.001, 0.1)),
      a: role(uniform([24], -16, -1)),
      b: role(normal([1, tokens, 1, 128])),
      c: role(normal([1, tokens, 1, 128])),
    },
    ours: ({ a, ...rest }) => selectiveScan({ ...rest, a: a.unsqueeze(1) }).output,
    pytorch: { "chunks of 64": call(64), "chunks of 128": call(128) },
  });
}

const HEADS_OF_64 = [1, 512, 12, 64];

export const RECURRENCE_PORTS: readonly Port[] = [
  deltaRule("gated delta rule, 1 token, 32 heads", 1, 32, fixed),
  deltaRule("gated delta rule, 512 tokens, 16 heads", 512, 16, fixed),
  deltaRule("train a gated delta rule, 256 tokens, 8 heads", 256, 8, trained),
  mamba2("Mamba-2 scan, 512 tokens", 512, fixed),
  mamba2("train a Mamba-2 scan, 256 tokens", 256, trained),
  port({
    name: "Mamba scan, 512 tokens of 1536",
    inputs: {
      x: normal([1, 512, 1536, 1]),
      dt: uniform([1, 512, 1536], 0.001, 0.1),
      a: uniform([1536, 16], -16, -1),
      b: normal([1, 512, 1, 16]),
      c: normal([1, 512, 1, 16]),
    },
    ours: (inputs) => selectiveScan(inputs).output,
    // transformers' form expands every token's state beforehand, and is slower.
    pytorch: `
      state, outputs = torch.zeros(a.shape), []
      for x_t, dt_t, b_t, c_t in zip(x[0], dt[0, :, :, None], b[0], c[0, :, 0]):
          state.mul_((dt_t * a).exp_()).addcmul_(dt_t * x_t, b_t)
          outputs.append(state @ c_t)
      torch.stack(outputs)`,
  }),
  port({
    name: "gated linear attention, 512 tokens, 12 heads",
    inputs: {
      q: normal(HEADS_OF_64),
      k: normal(HEADS_OF_64),
      v: normal(HEADS_OF_64),
      g: uniform(HEADS_OF_64, -0.1, 0),
    },
    ours: ({ q, k, v, g }) => gatedLinearAttention({ queries: q, keys: k, values: v, decay: g.exp() }).output,
    // In chunks of 64, which is safe only while their decay stays within f32's range.
    pytorch: `
      state, outputs = torch.zeros(12, 64, 64), []
      for q, k, v, g in zip(*(each[0].transpose(0, 1).split(64, 1) for each in (q, k, v, g))):
          decay = g.cumsum(1).exp()
          q, k = q * decay, k / decay
          outputs.append(q @ state + (q @ k.mT).tril() @ v)
          state = (state + k.mT @ v) * decay[:, -1, :, None]
      torch.cat(outputs, 1).transpose(0, 1)`,
  }),
  port({
    name: "RWKV-7, 512 tokens, 12 heads",
    inputs: {
      q: normal(HEADS_OF_64),
      k: normal(HEADS_OF_64),
      v: normal(HEADS_OF_64),
      decay: uniform(HEADS_OF_64, 0.55, 1),
      a: normal(HEADS_OF_64, 1 / 8),
      b: normal(HEADS_OF_64, 1 / 16),
    },
    ours: ({ q, k, v, ...rest }) => rwkv7({ queries: q, keys: k, values: v, ...rest }).output,
    pytorch: `
      state, outputs = torch.zeros(12, 64, 64), []
      for q, k, v, decay, a, b in zip(*(each[0, :, :, None] for each in (q, k, v, decay, a, b))):
          read = state @ a.mT
          state.mul_(decay).addcmul_(read, b).addcmul_(v.mT, k)
          outputs.append(state @ q.mT)
      torch.stack(outputs)`,
  }),
  port({
    name: "solveTriangular, 1024 x 1024 by 256",
    inputs: { a: normal([1024, 1024], 1 / 64), b: normal([1024, 256]) },
    ours: ({ a, b }) => solveTriangular(a, b, { upper: false, unitriangular: true }),
    pytorch: "torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)",
  }),
  port({
    name: "train solveTriangular, 128 of 64 x 64",
    inputs: { a: trained(normal([128, 64, 64], 1 / 16)), b: trained(normal([128, 64, 64])) },
    ours: ({ a, b }) => solveTriangular(a, b, { upper: false, unitriangular: true }),
    pytorch: "torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)",
  }),
];
