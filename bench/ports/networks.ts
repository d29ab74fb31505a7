// Parts of networks, forwards and backwards.
import { attention, conv2d, expertLinear, maxPool2d } from "ggml-ts";
import { indices, normal, type Port, port, trained, weight } from "./port.js";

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
    name: "train an embedding, 4096 of 50,000 x 128, AdamW",
    inputs: { table: trained(normal([50_000, 128], 0.02)), ids: indices([32, 128], 50_000) },
    ours: ({ table, ids }) => table.getRows(ids),
    pytorch: "F.embedding(ids, table)",
    takesStep: true,
  }),
];
