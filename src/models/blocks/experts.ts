// The mixture of experts: a router scores the experts for each token, and the best few, each a gated MLP, are summed
// with those scores as their weights.
import type { Tensor, Variable } from "../../index.js";
import {
  type Chunk,
  type ExpertLayer,
  type FolderTensor,
  type FolderTensors,
  type Stored,
  stored,
} from "../architecture.js";
import type { Decoder, LayerScope } from "./decoder.js";

export interface ExpertCounts {
  /** How many experts a layer has. It is 0 in a dense model. */
  readonly experts: number;
  /** How many of them each token uses. */
  readonly used: number;
}

/**
 * @param defaults What transformers assumes where config.json is silent.
 * @param usedKey The key of `used` there.
 */
export function readExperts(
  { config }: Decoder,
  defaults: Partial<ExpertCounts> = {},
  usedKey = "num_experts_per_tok",
): ExpertCounts {
  const key = config.transformers.has("num_experts") ? "num_experts" : "num_local_experts";
  const experts = config.integer([key, "expert_count"], { transformers: defaults.experts, gguf: 0 });
  if (experts === 0) return { experts, used: 0 };
  const used = config.count([usedKey, "expert_used_count"], { transformers: defaults.used });
  config.check(used <= experts, `each token uses ${used} experts, but there are only ${experts}`);
  return { experts, used };
}

export interface Routing {
  /** What turns the router's logits into scores. The default is a softmax over all experts. */
  readonly scores?: "softmax" | "sigmoid";
  /** Whether the chosen experts' scores are divided by their sum. The default is true. */
  readonly normalize?: boolean;
  /** Multiplies the weights. */
  readonly scale?: number;
}

export type ExpertProjection = "gate" | "up" | "down";

export interface MixtureOptions extends ExpertCounts, Routing {
  /** Of each expert. */
  readonly ffnWidth: number;
  /** Combines the outputs of an expert's gate and up projections. The default is SwiGLU. */
  readonly glu?: (gate: Tensor, up: Tensor) => Tensor;
  /** Whether the router and the experts have biases. */
  readonly bias?: boolean;
  /** `[experts]`: added to the scores to choose the experts, but not to weigh them. */
  readonly selectionBias?: Stored<Variable>;
  /** `[experts]`: multiplies each expert's output. */
  readonly expertScales?: Stored<Variable>;
  /** The router's module in a folder, under each name that it may have. The default is `mlp.gate`. */
  readonly routerNames?: readonly string[];
  /** The same for the experts' module. The default is `mlp.experts`. */
  readonly expertNames?: readonly string[];
  /** For a folder whose layout is not a usual one. `module` is the first of `expertNames`, in full. */
  readonly from?: (folder: FolderTensors, module: string, projection: ExpertProjection) => FolderTensor;
}

/** A `Block`. The router reads `x` too, unless it is given an input of its own. */
export type Mixture = (x: Tensor, chunk: Chunk, routerInput?: Tensor) => Tensor;

/** Keeps a sum of sigmoids from being 0, as in transformers. */
const SIGMOID_EPS = 1e-6;

export function mixtureOfExperts(layer: LayerScope, options: MixtureOptions): Stored<Mixture> {
  const { experts, ffnWidth, bias, glu = (gate: Tensor, up: Tensor): Tensor => gate.silu().mul(up) } = options;
  const { routerNames = ["mlp.gate"], expertNames = ["mlp.experts"] } = options;
  const { width, config } = layer.decoder;
  config.check(experts > 0, `layer ${layer.index} is a mixture of experts, but their number is 0`);
  const inFolder = (module: string): string => layer.name(module, "")[0];
  const modules = expertNames.map(inFolder);
  const projection = (which: ExpertProjection, outputs: number, inputs: number): ExpertLayer => ({
    name: layer.name(`${expertNames[0]}.${which}_proj`, `ffn_${which}_exps`),
    shape: [experts, outputs, inputs],
    bias,
    from: (folder) => options.from?.(folder, modules[0], which) ?? readProjection(folder, modules, which),
  });
  const weights = {
    router: stored.linear(layer.name(routerNames[0], "ffn_gate_inp"), [experts, width], {
      // A small error can change which experts are chosen.
      exact: true,
      bias,
      from(folder) {
        const names = routerNames.map((module) => inFolder(module) + folder.name.slice(folder.name.lastIndexOf(".")));
        return folder.read(folder.shape, names.find(folder.has));
      },
    }),
    gateUp: layer.hasInGguf("ffn_gate_up_exps.weight")
      ? stored.experts({ name: `blk.${layer.index}.ffn_gate_up_exps`, shape: [experts, 2 * ffnWidth, width], bias })
      : stored.experts(projection("gate", ffnWidth, width), projection("up", ffnWidth, width)),
    down: stored.experts(projection("down", width, ffnWidth)),
    selectionBias: options.selectionBias,
    expertScales: options.expertScales,
  };
  return stored.block(
    weights,
    ({ router, gateUp, down, selectionBias, expertScales }): Mixture =>
      (x, _chunk, routerInput = x) => {
        const { ids, weights } = route(router(routerInput), options, selectionBias);
        const [gate, up] = gateUp(x.unsqueeze(1), ids).split(ffnWidth, -1);
        const outputs = down(glu(gate, up), ids).mul(weights.unsqueeze(-1));
        return (expertScales ? outputs.mul(expertScales.unsqueeze(-1).getRows(ids)) : outputs).sum(1);
      },
  );
}

/** From logits of `[tokens, experts]`, the chosen experts and their weights, both `[tokens, used]`. */
function route(
  logits: Tensor,
  { used, scores: kind = "softmax", normalize = true, scale = 1 }: ExpertCounts & Routing,
  selectionBias: Tensor | undefined,
): { ids: Tensor; weights: Tensor } {
  const scores = kind === "softmax" ? logits.softmax(-1) : logits.sigmoid();
  const ids = (selectionBias ? scores.add(selectionBias) : logits).topk(used).indices;
  let weights = scores.gather(1, ids);
  // Normalising cancels the rest of a softmax, which then need not be computed.
  if (normalize && kind === "softmax") weights = logits.gather(1, ids).softmax(-1);
  else if (normalize) weights = weights.div(weights.sum(-1, { keepDims: true }).add(SIGMOID_EPS));
  return { ids, weights: scale === 1 ? weights : weights.mul(scale) };
}

/** Mixtral's and LFM2's names for an expert's projections. */
const NUMBERED = { gate: "w1", up: "w3", down: "w2" };

/** A projection's `[experts, outputs, inputs]`, from a folder that holds the experts fused or one by one. */
function readProjection(folder: FolderTensors, modules: readonly string[], which: ExpertProjection): FolderTensor {
  const [experts, outputs, inputs] = folder.shape;
  const isDown = which === "down";
  for (const module of modules) {
    const own = `${module}.${isDown ? "down_proj" : "gate_up_proj"}`;
    const granite = module.replace(/experts$/, `${isDown ? "output" : "input"}_linear.weight`);
    const fused = [own, `${own}.weight`, granite].find(folder.has);
    if (fused === undefined) continue;
    if (isDown) return folder.read(folder.shape, fused);
    const start = which === "gate" ? 0 : outputs;
    return folder.read([experts, 2 * outputs, inputs], fused).slice(1, start, start + outputs);
  }
  const spellings = modules.flatMap((module) =>
    [`${which}_proj`, NUMBERED[which]].map((name) => (expert: number) => `${module}.${expert}.${name}.weight`),
  );
  const nameOf = spellings.find((spelling) => folder.has(spelling(0))) ?? spellings[0];
  return folder.stack(Array.from({ length: experts }, (_, expert) => folder.read([outputs, inputs], nameOf(expert))));
}
