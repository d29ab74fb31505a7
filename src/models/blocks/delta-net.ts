// The gated delta net (Yang and others, 2025): linear attention by the gated delta rule, after a short convolution.
import { gatedDeltaRule, rmsNorm, type Tensor } from "../../index.js";
import { type FolderTensor, type Linear, type Stored, type StoredLinear, stored } from "../architecture.js";
import type { Block, Decoder, DecoderLayer, LayerScope } from "./decoder.js";
import { causalConvolution } from "./hybrid.js";

/** transformers fixes this, whatever the other norms have. */
const L2_EPS = 1e-6;

export interface DeltaNetSizes {
  readonly keyHeads: number;
  readonly keySize: number;
  readonly valueHeads: number;
  readonly valueSize: number;
  readonly convolutionSize: number;
}

export function readDeltaNet({ config }: Decoder): DeltaNetSizes {
  const keyHeads = config.count(["linear_num_key_heads", "ssm.group_count"], { transformers: 16 });
  const keySize = config.count(["linear_key_head_dim", "ssm.state_size"], { transformers: 128 });
  const valueHeads = config.count(["linear_num_value_heads", "ssm.time_step_rank"], { transformers: 32 });
  const valueWidth = (): number => valueHeads * config.transformers.count("linear_value_head_dim", 128);
  const valueSize = config.count([valueWidth, "ssm.inner_size"]) / valueHeads;
  config.check(Number.isInteger(valueSize), `the values do not make ${valueHeads} equal heads`);
  config.check(valueHeads % keyHeads === 0, `${valueHeads} value heads cannot share ${keyHeads} key heads evenly`);
  // llama.cpp takes the keys' size for both.
  config.fixedInGguf("linear_value_head_dim", valueSize, keySize);
  const convolutionSize = config.count(["linear_conv_kernel_dim", "ssm.conv_kernel"], { transformers: 4 });
  return { keyHeads, keySize, valueHeads, valueSize, convolutionSize };
}

export function gatedDeltaNet(layer: LayerScope, sizes: DeltaNetSizes): DecoderLayer {
  const { keyHeads, keySize, valueHeads, valueSize } = sizes;
  const { width, eps } = layer.decoder;
  const [keyWidth, valueWidth] = [keyHeads * keySize, valueHeads * valueSize];
  const convolution = { channels: 2 * keyWidth + valueWidth, size: sizes.convolutionSize };
  const perHead = (module: string, gguf: string, change: (value: number) => number): Stored<Tensor> =>
    stored.tensor(layer.name(`linear_attn.${module}`, gguf), [valueHeads], {
      from: ({ read }) => tiled(read(), 0, 1, sizes).map(change),
    });
  const weights = {
    project: projections(layer, sizes),
    convolve: causalConvolution(layer, ["linear_attn.conv1d", "ssm_conv1d"], {
      ...convolution,
      reorder: (tensor) => tiled(tensor, 0, valueSize, sizes),
    }),
    stepBias: perHead("dt_bias", "ssm_dt.bias", (bias) => bias),
    rate: perHead("A_log", "ssm_a", (log) => -Math.exp(log)),
    // Unlike the model's other norms, this has no offset.
    norm: stored.module(layer.name("linear_attn.norm", "ssm_norm"), [valueSize]),
    out: layer.linear("linear_attn.out_proj", "ssm_out", [width, valueWidth], {
      from: ({ read }) => tiled(read(), 1, valueSize, sizes),
    }),
  };

  /** Scales each head of Q or K to this L2 norm, and repeats the heads so that there is one for each value head. */
  const normalized = (x: Tensor, length: number): Tensor =>
    rmsNorm(x.reshape([-1, 1, keyHeads, keySize]), { eps: L2_EPS / keySize })
      .mul(length / Math.sqrt(keySize))
      .expand([x.shape[0], valueHeads / keyHeads, keyHeads, keySize])
      .reshape([-1, valueHeads, keySize]);

  const forward = stored.block(
    weights,
    ({ project, convolve, stepBias, rate, norm, out }): Block =>
      (x, chunk) => {
        const [qkv, gate, beta, steps] = project(x);
        const [queries, keys, values] = convolve(qkv, chunk).silu().split([keyWidth, keyWidth, valueWidth], 1);
        const mixed = chunk.recur(layer.index, gatedDeltaRule, {
          queries: normalized(queries, keySize ** -0.5),
          keys: normalized(keys, 1),
          values: values.reshape([-1, valueHeads, valueSize]),
          decay: steps.add(stepBias).softplus().mul(rate).exp().unsqueeze(-1),
          beta: beta.sigmoid(),
        });
        const gated = rmsNorm(mixed, { ...norm, eps }).mul(gate.reshape([-1, valueHeads, valueSize]).silu());
        return out(chunk.needed(layer.index, gated.reshape([-1, valueWidth])));
      },
  );
  return { cache: { convolution, recurrent: [valueHeads, valueSize, keySize] }, forward };
}

/** Gives Q, K and V side by side, the output's gate, beta, and the decay's steps, all before their activations. */
function projections(layer: LayerScope, sizes: DeltaNetSizes): Stored<(x: Tensor) => Tensor[]> {
  const { keyHeads, keySize, valueHeads, valueSize } = sizes;
  const valueWidth = valueHeads * valueSize;
  const qkvWidth = 2 * keyHeads * keySize + valueWidth;
  const linear = (module: string, gguf: string, outputs: number, headSize: number): StoredLinear =>
    layer.linear(`linear_attn.in_proj_${module}`, gguf, [outputs, layer.decoder.width], {
      from: ({ read }) => tiled(read(), 0, headSize, sizes),
    });
  const matmuls = (...parts: (readonly [Stored<Linear>, readonly number[]])[]): Stored<(x: Tensor) => Tensor[]> =>
    stored.block(
      parts.map(([weights]) => weights),
      (linears) => (x: Tensor) => linears.flatMap((apply, i) => apply(x).split(parts[i][1], 1)),
    );
  // llama.cpp's converter joins these in pairs since 1.0.
  if (layer.hasInGguf("attn_qkv_gate.weight")) {
    return matmuls(
      [linear("qkvz", "attn_qkv_gate", qkvWidth + valueWidth, valueSize), [qkvWidth, valueWidth]],
      [linear("ba", "ssm_beta_alpha", 2 * valueHeads, 1), [valueHeads, valueHeads]],
    );
  }
  // Quantisation mixes give QKV more bits than the rest, and joining two types would copy their outputs.
  const rest = stored.joined(
    linear("z", "attn_gate", valueWidth, valueSize),
    linear("b", "ssm_beta", valueHeads, 1),
    linear("a", "ssm_alpha", valueHeads, 1),
  );
  return matmuls(
    [linear("qkv", "attn_qkv", qkvWidth, valueSize), [qkvWidth]],
    [rest, [valueWidth, valueHeads, valueHeads]],
  );
}

/**
 * Reorders the value heads, of `headSize` indices each, at the end of an axis. In a folder, those that share a key head
 * are adjacent. In GGUF, value head `i` has key head `i % keyHeads`.
 */
function tiled(tensor: FolderTensor, axis: number, headSize: number, sizes: DeltaNetSizes): FolderTensor {
  const { keyHeads, valueHeads } = sizes;
  if (keyHeads === valueHeads) return tensor;
  const start = tensor.shape[axis] - valueHeads * headSize;
  const order = Array.from({ length: tensor.shape[axis] }, (_, index) => {
    if (index < start) return index;
    const head = Math.floor((index - start) / headSize);
    const source = (head % keyHeads) * (valueHeads / keyHeads) + Math.floor(head / keyHeads);
    return index + (source - head) * headSize;
  });
  return tensor.take(axis, order);
}
