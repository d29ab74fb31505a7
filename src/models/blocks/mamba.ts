// The Mamba-2 mixer (Dao and Gu, 2024): a short convolution, a selective scan with one decay for each head, and a gated norm.
import { rmsNorm, selectiveScan, type Tensor } from "../../index.js";
import { type Config, type Stored, stored } from "../architecture.js";
import type { Block, Decoder, DecoderLayer, LayerScope } from "./decoder.js";
import { causalConvolution } from "./hybrid.js";

export interface MambaSettings {
  readonly heads: number;
  readonly headSize: number;
  readonly stateSize: number;
  /** The heads of a group share B and C, and are normalised together. */
  readonly groups: number;
  readonly convolutionSize: number;
  readonly convolutionBias: boolean;
  readonly projectionBias: boolean;
  /** Bounds on the step sizes. */
  readonly stepLimits: { readonly min: number; readonly max: number } | undefined;
}

export function readMamba({ config, width }: Decoder): MambaSettings {
  const json = config.transformers;
  const expansion = config.fixedInGguf("mamba_expand", json.count("mamba_expand", 2), 2);
  const innerWidth = config.count([() => expansion * width, "ssm.inner_size"]);
  // mamba_d_head must follow from these, and mamba_chunk_size only regroups the same sums.
  const heads = config.count(["mamba_n_heads", "ssm.time_step_rank"], { transformers: 128 });
  const groups = config.count(["mamba_n_groups", "ssm.group_count"], { transformers: 1 });
  config.check(innerWidth % heads === 0, `Mamba's ${innerWidth} channels do not make ${heads} equal heads`);
  config.check(heads % groups === 0, `Mamba's ${heads} heads do not make ${groups} equal groups`);
  return {
    heads,
    headSize: innerWidth / heads,
    stateSize: config.count(["mamba_d_state", "ssm.state_size"], { transformers: 256 }),
    groups,
    convolutionSize: config.count(["mamba_d_conv", "ssm.conv_kernel"], { transformers: 4 }),
    convolutionBias: config.fixedInGguf("mamba_conv_bias", json.flag("mamba_conv_bias", true), true),
    projectionBias: config.fixedInGguf("mamba_proj_bias", json.flag("mamba_proj_bias", false), false),
    stepLimits: readStepLimits(config),
  };
}

function readStepLimits(config: Config): MambaSettings["stepLimits"] {
  const key = "time_step_limit";
  const unbounded = [0, Number.POSITIVE_INFINITY];
  // JSON has no infinity, so transformers writes an object for it.
  const decoded = (bound: unknown): unknown =>
    JSON.stringify(bound) === '{"__float__":"Infinity"}' ? Number.POSITIVE_INFINITY : bound;
  const isPair = (list: unknown): boolean =>
    Array.isArray(list) && list.length === 2 && list.every((bound) => typeof decoded(bound) === "number");
  const given = config.transformers.read<unknown[]>(key, unbounded, "a list of two numbers", isPair).map(decoded);
  const [min, max] = config.fixedInGguf(key, given as number[], unbounded);
  config.check(min <= max, `"${key}" runs from ${min} down to ${max}`);
  return min <= 0 && max === Number.POSITIVE_INFINITY ? undefined : { min, max };
}

export function mamba2(layer: LayerScope, settings: MambaSettings): DecoderLayer {
  const { heads, headSize, stateSize, groups, stepLimits, projectionBias: bias } = settings;
  const { width, eps } = layer.decoder;
  const [innerWidth, groupedWidth] = [heads * headSize, groups * stateSize];
  const convolution = { channels: innerWidth + 2 * groupedWidth, size: settings.convolutionSize };
  const perHead = (module: string, gguf: string, change: (value: number) => number): Stored<Tensor> =>
    stored.tensor(layer.name(`mamba.${module}`, gguf), [heads, 1], {
      from: ({ read, shape }) => read([heads]).reshape(shape).map(change),
    });
  const weights = {
    project: layer.linear("mamba.in_proj", "ssm_in", [innerWidth + convolution.channels + heads, width], { bias }),
    convolve: causalConvolution(layer, ["mamba.conv1d", "ssm_conv1d"], {
      ...convolution,
      bias: settings.convolutionBias,
    }),
    stepBias: stored.tensor(layer.name("mamba.dt_bias", "ssm_dt.bias"), [heads]),
    rate: perHead("A_log", "ssm_a", (log) => -Math.exp(log)),
    skip: perHead("D", "ssm_d", (weight) => weight),
    norm: stored.module(layer.name("mamba.norm", "ssm_norm"), [groups, innerWidth / groups], {
      from: ({ read, shape }) => read([innerWidth]).reshape(shape),
    }),
    out: layer.linear("mamba.out_proj", "ssm_out", [width, innerWidth], { bias }),
  };

  const forward = stored.block(
    weights,
    ({ project, convolve, stepBias, rate, skip, norm, out }): Block =>
      (input, chunk) => {
        const [gate, xbc, rawSteps] = project(input).split([innerWidth, convolution.channels, heads], 1);
        const [channels, b, c] = convolve(xbc, chunk).silu().split([innerWidth, groupedWidth, groupedWidth], 1);
        const x = channels.reshape([-1, heads, headSize]);
        const steps = rawSteps.add(stepBias).softplus();
        const scanned = chunk.recur(layer.index, selectiveScan, {
          x,
          dt: stepLimits ? steps.clamp(stepLimits) : steps,
          a: rate,
          b: b.reshape([-1, groups, stateSize]),
          c: c.reshape([-1, groups, stateSize]),
        });
        const gated = scanned.add(x.mul(skip)).mul(gate.reshape([-1, heads, headSize]).silu());
        const normed = rmsNorm(gated.reshape([-1, groups, innerWidth / groups]), { ...norm, eps });
        return out(chunk.needed(layer.index, normed.reshape([-1, innerWidth])));
      },
  );
  return { cache: { convolution, recurrent: [heads, headSize, stateSize] }, forward };
}
