// Work on arrays that is no part of a network.
import { irfft, rfft, stack, stft, zeros } from "ggml-ts";
import { indices, integers, normal, type Port, port, trained, typed, uniform } from "./port.js";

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
  port({
    name: "scatterAdd, a histogram of 1M in 1000 bins",
    inputs: { bins: indices([1_000_000], 1000), weights: uniform([1_000_000], 0, 1) },
    ours: ({ bins, weights }) => zeros([1000]).scatterAdd(0, bins, weights),
    pytorch: "torch.zeros(1000).scatter_add_(0, bins, weights)",
  }),
  port({
    name: "indexSelect, 512 columns of 1024 x 1024",
    inputs: { x: normal(MILLION), columns: indices([512], 1024) },
    ours: ({ x, columns }) => x.indexSelect(1, columns),
    pytorch: "x.index_select(1, columns)",
  }),
  port({
    name: "narrow at a run-time offset, 512 of 4096 x 256",
    inputs: { x: normal([4096, 256]), start: indices([], 3584) },
    ours: ({ x, start }) => x.narrow(0, start, 512).tanh(),
    pytorch: "x.narrow(0, start, 512).tanh()",
  }),
  port({
    name: "norm, std and prod, 1024 x 1024",
    inputs: { x: uniform(MILLION, 0.9, 1.1) },
    ours: ({ x }) => [x.norm(2, 1), x.std(1), x.prod(1)],
    pytorch: "x.norm(2, 1), x.std(1), x.prod(1)",
  }),
  port({
    name: "atan2 and log10, 1M",
    inputs: { re: normal(MILLION), im: normal(MILLION) },
    ours: ({ re, im }) => [im.atan2(re), re.square().add(im.square()).log10()],
    pytorch: "im.atan2(re), (re.square() + im.square()).log10()",
  }),
  port({
    name: "powers and column sums, 300,000 x 3",
    inputs: { x: uniform([300_000, 3], 0.5, 2) },
    ours: ({ x }) => [x.pow(3).sum(0), x.pow(-1).sum(0)],
    pytorch: "x.pow(3).sum(0), x.pow(-1).sum(0)",
  }),
  port({
    name: "train a softmax of a transposed 1024 x 1024",
    inputs: { x: trained(normal(MILLION)) },
    ours: ({ x }) => x.transpose().softmax(),
    pytorch: "x.T.softmax(-1)",
  }),
  port({
    name: "rfft, 256 x 4096",
    inputs: { x: normal([256, 4096]) },
    ours: ({ x }) => rfft(x),
    pytorch: "torch.view_as_real(torch.fft.rfft(x))",
  }),
  port({
    name: "train an FFT convolution, 4 x 64 x 2048",
    inputs: { x: trained(normal([4, 64, 2048])), filter: trained(normal([64, 2048], 0.02)) },
    ours({ x, filter }) {
      const [[a, b], [c, d]] = [x, filter].map((signal) => rfft(signal, { n: 4096 }).unbind(-1));
      return irfft(stack([a.mul(c).sub(b.mul(d)), a.mul(d).add(b.mul(c))], -1)).slice(-1, 0, 2048);
    },
    pytorch: "torch.fft.irfft(torch.fft.rfft(x, 4096) * torch.fft.rfft(filter, 4096))[..., :2048]",
  }),
  port({
    name: "stft and power, 30 s in frames of 400",
    inputs: { signal: normal([480_000]), window: uniform([400], 0, 1) },
    ours: ({ signal, window }) => stft(signal, 400, { hopLength: 160, window }).square().sum(-1),
    pytorch: `
      spectrum = torch.stft(signal, 400, 160, window=window, return_complex=True)
      spectrum.real.square() + spectrum.imag.square()`,
  }),
];
