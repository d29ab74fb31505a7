// Parts of networks, forwards and backwards.
import {
  arange,
  attention,
  avgPool3d,
  binaryCrossEntropyWithLogits,
  checkpoint,
  conv1d,
  conv2d,
  crossEntropy,
  einsum,
  expertLinear,
  l2Normalize,
  maxPool2d,
  maxPool3d,
  type Tensor,
  where,
  zeros,
} from "ggml-ts";
import { indices, integers, normal, type Port, port, trained, typed, uniform, weight } from "./port.js";

function experts(count: number): Port {
  return port({
    name: `train top-2 of ${count} experts, 1024 tokens of 256`,
    inputs: {
      x: trained(normal([1024, 256])),
      router: weight([count, 256]),
      up: weight([count, 512, 256], 256),
      down: weight([count, 256, 512], 512),
    },
    ours({ x, router, up, down }) {
      const { values, indices: ids } = x.linear(router).topk(2);
      const y = expertLinear(expertLinear(x.unsqueeze(1), up, ids).silu(), down, ids);
      return y.mul(values.softmax().unsqueeze(-1)).sum(1);
    },
    pytorch: `
      values, ids = F.linear(x, router).topk(2)
      order = ids.flatten().argsort()
      groups = x.index_select(0, order // 2).split(ids.flatten().bincount(minlength=len(up)).tolist())
      y = torch.cat([F.linear(F.silu(F.linear(rows, u)), d) for rows, u, d in zip(groups, up, down)])
      torch.zeros_like(x).index_add(0, order // 2, y * values.softmax(-1).flatten()[order, None])`,
  });
}

const CAUSAL_SHAPE = [1, 4, 2048, 64];
const BY_TOKEN = [8, 128, 8, 64];

export const NETWORK_PORTS: readonly Port[] = [
  experts(8),
  experts(64),
  port({
    name: "train causal attention, 2048 tokens, 4 heads of 64",
    inputs: { q: trained(normal(CAUSAL_SHAPE)), k: trained(normal(CAUSAL_SHAPE)), v: trained(normal(CAUSAL_SHAPE)) },
    ours: ({ q, k, v }) => attention(q, k, v, { causal: true }),
    pytorch: "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
  }),
  port({
    name: "train a 13 x 13 max pool, 4 x 128 x 20 x 20",
    inputs: { x: trained(normal([4, 128, 20, 20])) },
    ours: ({ x }) => maxPool2d(x, 13, { stride: 1, padding: 6 }),
    pytorch: {
      plain: "F.max_pool2d(x, 13, 1, 6)",
      "channels last": "F.max_pool2d(channels_last(x), 13, 1, 6)",
    },
  }),
  port({
    name: "train a 3 x 3 convolution, 64 x 256 x 4 x 4",
    inputs: { x: trained(normal([64, 256, 4, 4])), w: weight([256, 256, 3, 3]) },
    ours: ({ x, w }) => conv2d(x, w, { padding: 1 }),
    pytorch: { plain: "F.conv2d(x, w, padding=1)", "channels last": "F.conv2d(channels_last(x), w, padding=1)" },
  }),
  port({
    name: "train a causal convolution, 8 x 128 x 512",
    inputs: { x: trained(normal([8, 128, 512])), w: weight([128, 128, 3]) },
    ours: ({ x, w }) => conv1d(x, w, { dilation: 4, padding: [[8, 0]] }),
    pytorch: "F.conv1d(F.pad(x, (8, 0)), w, dilation=4)",
  }),
  port({
    name: "train a 3-D max pool, 2 x 32 x 32 x 32 x 32",
    inputs: { x: trained(normal([2, 32, 32, 32, 32])) },
    ours: ({ x }) => maxPool3d(x, 2),
    pytorch: { plain: "F.max_pool3d(x, 2)", "channels last": "F.max_pool3d(channels_last(x), 2)" },
  }),
  port({
    name: "train a 3-D average pool, 2 x 32 x 16 x 28 x 28",
    inputs: { x: trained(normal([2, 32, 16, 28, 28])) },
    ours: ({ x }) => avgPool3d(x, 3, { stride: 2, padding: 1 }),
    pytorch: "F.avg_pool3d(x, 3, 2, 1)",
  }),
  port({
    name: "train einsum, attention of 8 x 128 x 8 x 64",
    inputs: { q: trained(normal(BY_TOKEN)), k: trained(normal(BY_TOKEN, 1 / 8)), v: trained(normal(BY_TOKEN)) },
    ours: ({ q, k, v }) => einsum("bhqk,bkhd->bqhd", einsum("bqhd,bkhd->bhqk", q, k).softmax(), v),
    pytorch: `torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v)`,
  }),
  port({
    name: "train einsum, bilinear of 256 x 128 to 32",
    inputs: { x: trained(normal([256, 128])), w: weight([32, 128, 128]), y: trained(normal([256, 128])) },
    ours: ({ x, w, y }) => einsum("bi,oij,bj->bo", x, w, y),
    pytorch: `torch.einsum("bi,oij,bj->bo", x, w, y)`,
  }),
  port({
    name: "train indexSelect and scatterAdd, 100,000 edges of 64",
    inputs: {
      x: trained(normal([10_000, 64])),
      source: indices([100_000], 10_000),
      target: indices([100_000], 10_000),
    },
    ours: ({ x, source, target }) =>
      zeros(x.shape).scatterAdd(0, target.unsqueeze(1).expand([100_000, 64]), x.indexSelect(0, source)),
    pytorch: {
      scatter_add: "torch.zeros_like(x).scatter_add_(0, target[:, None].expand(-1, 64), x.index_select(0, source))",
      index_add: "torch.zeros_like(x).index_add_(0, target, x.index_select(0, source))",
    },
  }),
  port({
    name: "train crossEntropy with all options, 512 x 8192",
    inputs: { logits: trained(normal([512, 8192])), ids: indices([512], 8192), classWeights: uniform([8192], 0.5, 2) },
    ours: ({ logits, ids, classWeights }) =>
      crossEntropy(logits, where(ids.lt(800), -100, ids), { weight: classWeights, labelSmoothing: 0.1 }),
    pytorch: "F.cross_entropy(logits, torch.where(ids < 800, -100, ids), classWeights, label_smoothing=0.1)",
  }),
  port({
    name: "train binary cross entropy, 1024 x 1000",
    inputs: { logits: trained(normal([1024, 1000], 3)), labels: typed("f32", integers([1024, 1000], 0, 2)) },
    ours: ({ logits, labels }) => binaryCrossEntropyWithLogits(logits, labels),
    pytorch: "F.binary_cross_entropy_with_logits(logits, labels)",
  }),
  port({
    name: "train a contrastive loss, 512 pairs of 128",
    inputs: { a: trained(normal([512, 128])), b: trained(normal([512, 128])) },
    ours({ a, b }) {
      const [logits, pairs] = [l2Normalize(a).linear(l2Normalize(b)).mul(14), arange(512, { dtype: "i32" })];
      return crossEntropy(logits, pairs).add(crossEntropy(logits.transpose(), pairs));
    },
    pytorch: `
      logits, pairs = F.linear(F.normalize(a), F.normalize(b)) * 14, torch.arange(512)
      F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)`,
  }),
  port({
    name: "train a graph convolution, 512 nodes, 128 x 4 features",
    inputs: { adjacency: weight([512, 512]), x: trained(normal([128, 512, 4])) },
    ours: ({ adjacency, x }) => adjacency.matmul(x).relu(),
    pytorch: "(adjacency @ x).relu()",
  }),
  port({
    name: "train 4 checkpointed blocks, 256 x 256",
    inputs: { x: trained(normal([256, 256])), up: weight([1024, 256]), down: weight([256, 1024]) },
    ours({ x, up, down }) {
      const block = checkpoint((h: Tensor) => h.add(h.linear(up).gelu().linear(down)));
      return block(block(block(block(x))));
    },
    pytorch: `
      def block(h):
          return torch.utils.checkpoint.checkpoint(lambda h: h + F.linear(F.gelu(F.linear(h, up)), down), h, use_reentrant=False)
      block(block(block(block(x))))`,
  }),
  port({
    name: "train an embedding, 4096 of 50,000 x 128, AdamW",
    inputs: { table: trained(normal([50_000, 128], 0.02)), ids: indices([32, 128], 50_000) },
    ours: ({ table, ids }) => table.getRows(ids),
    pytorch: "F.embedding(ids, table)",
    takesStep: true,
  }),
];
