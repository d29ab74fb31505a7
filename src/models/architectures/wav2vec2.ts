// wav2vec 2.0 with a CTC head: convolutions turn samples into frames, and a transformer scores letters for each.
import { attention, conv1d, layerNorm, type Tensor } from "../../index.js";
import { type Checkpoint, type Name, type SpeechNetwork, stored } from "../architecture.js";

export async function wav2vec2({ config, load }: Checkpoint): Promise<SpeechNetwork> {
  const channels = config.counts("conv_dim", [512, 512, 512, 512, 512, 512, 512]);
  const kernels = config.counts("conv_kernel", [10, 3, 3, 3, 3, 2, 2]);
  const strides = config.counts("conv_stride", [5, 2, 2, 2, 2, 2, 2]);
  const [width, ffnWidth] = [config.count("hidden_size", 768), config.count("intermediate_size", 3072)];
  const heads = config.count("num_attention_heads", 12);
  const positionalKernel = config.count("num_conv_pos_embeddings", 128);
  const groups = config.count("num_conv_pos_embedding_groups", 16);
  const eps = config.number("layer_norm_eps", 1e-5);
  // The large models have layer norm after each convolution, and pre-norm layers.
  const usesLayerNorm = config.choice("feat_extract_norm", ["group", "layer"], "group") === "layer";
  const isPreNorm = config.flag("do_stable_layer_norm", false);
  for (const key of ["hidden_act", "feat_extract_activation"]) config.choice(key, ["gelu"], "gelu");
  for (const key of ["add_adapter", "is_causal"]) config.choice(key, [false], false);
  config.choice("adapter_attn_dim", [0], 0);
  config.check(width % heads === 0 && width % groups === 0, `${heads} heads and ${groups} groups must divide ${width}`);
  config.check(
    kernels.length === channels.length && strides.length === channels.length,
    "conv_dim, conv_kernel and conv_stride differ in length",
  );

  const biased = { bias: true };
  const features = channels[channels.length - 1];
  const positional = "wav2vec2.encoder.pos_conv_embed.conv";
  const weights = await load(
    {
      convolutions: channels.map((outputs, i) => {
        const module = `wav2vec2.feature_extractor.conv_layers.${i}`;
        const shape = [outputs, channels[i - 1] ?? 1, kernels[i]];
        return {
          conv: stored.module(`${module}.conv`, shape, { bias: config.flag("conv_bias", false) }),
          norm: usesLayerNorm || i === 0 ? stored.module(`${module}.layer_norm`, [outputs], biased) : undefined,
        };
      }),
      featureNorm: stored.module("wav2vec2.feature_projection.layer_norm", [features], biased),
      projection: stored.linear("wav2vec2.feature_projection.projection", [width, features], biased),
      positional: {
        weight: stored.computed(
          {
            length: stored.tensor(`${positional}.weight_g`, [1, 1, positionalKernel]),
            direction: stored.tensor(`${positional}.weight_v`, [width, width / groups, positionalKernel]),
          },
          ({ length, direction }) => direction.mul(length.div(direction.square().sum([0, 1]).sqrt())),
        ),
        bias: stored.tensor(`${positional}.bias`, [width]),
      },
      norm: stored.module("wav2vec2.encoder.layer_norm", [width], biased),
      layers: stored.layers(config.count("num_hidden_layers", 12), (i) => {
        const name = (own: string, gguf: string): Name => [`wav2vec2.encoder.layers.${i}.${own}`, `blk.${i}.${gguf}`];
        return {
          qkv: stored.joined(
            ...["q", "k", "v"].map((of) =>
              stored.linear(name(`attention.${of}_proj`, `attn_${of}`), [width, width], biased),
            ),
          ),
          out: stored.linear(name("attention.out_proj", "attn_output"), [width, width], biased),
          attentionNorm: stored.module(name("layer_norm", "attn_norm"), [width], biased),
          up: stored.linear(name("feed_forward.intermediate_dense", "ffn_up"), [ffnWidth, width], biased),
          down: stored.linear(name("feed_forward.output_dense", "ffn_down"), [width, ffnWidth], biased),
          mlpNorm: stored.module(name("final_layer_norm", "ffn_norm"), [width], biased),
        };
      }),
      letters: stored.linear(["lm_head", "output"], [config.count("vocab_size", 32), width], biased),
    },
    // Only training masks frames, and only pre-training quantises them.
    { ignore: [/masked_spec_embed$/, /^(quantizer|project_hid|project_q)\./] },
  );

  /** Group norm with a group for each channel. Written without a reshape, it fuses with the GELU after it. */
  function groupNorm(x: Tensor, { weight, bias }: typeof weights.norm): Tensor {
    return layerNorm(x, { weight: weight.unsqueeze(1), bias: bias?.unsqueeze(1) });
  }

  /** `[frames, features]` */
  function extractFeatures(samples: Tensor): Tensor {
    let x = samples.reshape([1, 1, -1]);
    for (const [i, { conv, norm }] of weights.convolutions.entries()) {
      x = conv1d(x, conv.weight, { bias: conv.bias, stride: strides[i] });
      if (norm) x = usesLayerNorm ? layerNorm(x.transpose(), norm).transpose() : groupNorm(x, norm);
      x = x.gelu();
    }
    return x.squeeze(0).transpose();
  }

  function positionalEmbedding(x: Tensor): Tensor {
    const { weight, bias } = weights.positional;
    const padded = conv1d(x.transpose().unsqueeze(0), weight, {
      bias,
      groups,
      padding: Math.floor(positionalKernel / 2),
    });
    return padded.squeeze(0).slice(1, 0, x.shape[0]).gelu().transpose();
  }

  function logits(samples: Tensor): Tensor {
    const normed = (x: Tensor, norm: typeof weights.norm): Tensor => layerNorm(x, { ...norm, eps });
    const residual = (x: Tensor, norm: typeof weights.norm, block: (x: Tensor) => Tensor): Tensor =>
      isPreNorm ? x.add(block(normed(x, norm))) : normed(x.add(block(x)), norm);

    let x = weights.projection(normed(extractFeatures(samples), weights.featureNorm));
    x = x.add(positionalEmbedding(x));
    if (!isPreNorm) x = normed(x, weights.norm);
    for (const { qkv, out, attentionNorm, up, down, mlpNorm } of weights.layers) {
      x = residual(x, attentionNorm, (frames) => {
        const [queries, keys, values] = qkv(frames)
          .reshape([-1, 3 * heads, width / heads])
          .transpose(0, 1)
          .split(heads, 0);
        return out(attention(queries, keys, values).transpose(0, 1).flatten(1));
      });
      x = residual(x, mlpNorm, (frames) => down(up(frames).gelu()));
    }
    return weights.letters(isPreNorm ? normed(x, weights.norm) : x);
  }

  return {
    frameLength: kernels.reduceRight((length, kernel, i) => (length - 1) * strides[i] + kernel, 1),
    frameStep: strides.reduce((step, stride) => step * stride, 1),
    logits,
  };
}
