// ggml.h: the backward pass, and a graph's gradients.

import { GgmlError } from "../../base/errors.js";
import { describeValue } from "../../base/values.js";
import { isFloat } from "../../dtypes/layout.js";
import { sameShape } from "../../graph/layout.js";
import { isReal } from "../../ops/checks.js";
import {
  GGML_OP_ADD,
  GGML_OP_CUSTOM,
  GGML_OP_DUP,
  GGML_OP_NONE,
  GGML_OP_OPT_STEP_ADAMW,
  GGML_TENSOR_FLAG_COMPUTE,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_PARAM,
  GGML_TYPE_F32,
  GGML_TYPE_F64,
} from "../constants.js";
import { checkContext, type GgmlContext, placeholder, viewOf } from "../core/builder.js";
import { BACKWARD_OPERATION, Tape } from "../core/functionalize.js";
import { checkGraph, GgmlGraph } from "../core/graph.js";
import { lowerInto } from "../core/lower.js";
import { type BackwardPass, checkTensor, fillElements, GgmlTensor, type TensorMap } from "../core/tensor.js";
import { ggml_set_f32 } from "../ggml-cpu/elements.js";

const EXPAND = "ggml_build_backward_expand";

const isParameter = (tensor: GgmlTensor): boolean => (tensor.flags & GGML_TENSOR_FLAG_PARAM) !== 0;

/**
 * Appends the gradients of the sum of the graph's losses. `grad_accs` is null, or has an entry for each node of the
 * graph: null, or a tensor to accumulate its gradient in. Call `ggml_graph_reset` before computing.
 */
export function ggml_build_backward_expand(
  ctx: GgmlContext,
  cgraph: GgmlGraph,
  grad_accs: readonly (GgmlTensor | null)[] | null,
): void {
  checkContext(EXPAND, ctx);
  const given = checkAccumulators(checkGraph(EXPAND, cgraph).nodes, grad_accs);
  const node = newBackwardNode(cgraph, given);
  const pass = node.pass as BackwardPass;
  // A dry run, so that an op without a gradient throws before the graph has changed.
  lowerInto(new Tape(placeholder), [...pass.forward, node], () => true);
  for (const [loss, seed] of pass.seeds) if (!given.has(loss)) ctx.adopt(seed);
  ctx.adopt(node);
  for (const gradient of pass.gradients.values()) ctx.adopt(gradient);
  cgraph.visit(node, true);
  // Other gradients are not nodes. Each is computed only if it is allocated or used.
  for (const [tensor, gradient] of pass.gradients) {
    if (isParameter(tensor) || given.has(tensor)) cgraph.visit(gradient, true);
  }
  cgraph.pass = pass;
}

/** Null unless the tensor is a parameter or a loss of the graph's backward pass, or lies between the two. */
export function ggml_graph_get_grad(cgraph: GgmlGraph, node: GgmlTensor): GgmlTensor | null {
  return checkGraph("ggml_graph_get_grad", cgraph).gradientOf(checkTensor("ggml_graph_get_grad", node));
}

/** Null unless the tensor is a loss, or was given an accumulator. */
export function ggml_graph_get_grad_acc(cgraph: GgmlGraph, node: GgmlTensor): GgmlTensor | null {
  const caller = "ggml_graph_get_grad_acc";
  checkTensor(caller, node);
  return checkGraph(caller, cgraph).pass?.accumulators.get(node) ?? null;
}

/** Sets each loss's gradient to 1, and zeroes the other accumulators and the moments of each AdamW step. */
export function ggml_graph_reset(cgraph: GgmlGraph | null): void {
  const caller = "ggml_graph_reset";
  if (cgraph === null) return;
  const zeroed: GgmlTensor[] = [];
  const seeds: GgmlTensor[] = [];
  for (const { op, src, pass } of checkGraph(caller, cgraph).nodes) {
    if (op === GGML_OP_OPT_STEP_ADAMW) zeroed.push(...(src.slice(2, 4) as GgmlTensor[]));
    for (const [tensor, accumulator] of pass?.accumulators ?? []) {
      (pass?.seeds.has(tensor) ? seeds : zeroed).push(accumulator);
    }
  }
  for (const tensor of [...zeroed, ...seeds]) tensor.allocated(caller);
  for (const tensor of zeroed) fillElements(caller, tensor);
  for (const seed of seeds) ggml_set_f32(seed, 1);
}

/** Builds the backward node for the graph as it is now. The new tensors belong to no context yet. */
function newBackwardNode({ nodes, toCompute }: GgmlGraph, given: TensorMap): GgmlTensor {
  const parameters = nodes.filter(isParameter);
  const losses = nodes.filter(
    ({ op, flags }) => flags & GGML_TENSOR_FLAG_LOSS && (op === GGML_OP_NONE || flags & GGML_TENSOR_FLAG_COMPUTE),
  );
  for (const [found, noun, setter] of [
    [parameters, "parameter", "ggml_set_param"],
    [losses, "loss", "ggml_set_loss"],
  ] as const) {
    if (found.length > 0) continue;
    const advice = `call ${setter} on one, and then add the loss with ggml_build_forward_expand`;
    throw new GgmlError("USAGE", `${EXPAND}: the graph has no ${noun}; ${advice}`);
  }
  const forward = toCompute.filter((node) => node.operation !== undefined);
  const between = rootsBetween(parameters, losses, forward);
  const node = Object.assign(new GgmlTensor(GGML_TYPE_F32, [0]), { name: "backward pass", opNumber: GGML_OP_CUSTOM });
  const seeds = new Map(losses.map((loss) => [loss, given.get(loss) ?? newGradient(loss)]));
  const accumulators = new Map(seeds);
  const gradients = new Map<GgmlTensor, GgmlTensor>();
  for (const tensor of nodes) {
    if (seeds.has(tensor) || !(isParameter(tensor) || between.has(tensor.root))) continue;
    const accumulator = given.get(tensor);
    const gradient = newGradient(tensor, accumulator);
    Object.assign(gradient, { opNumber: accumulator ? GGML_OP_ADD : GGML_OP_DUP, operation: BACKWARD_OPERATION });
    gradient.src[0] = node;
    gradients.set(tensor, gradient);
    if (accumulator) accumulators.set(tensor, accumulator);
  }
  node.src = [...losses, ...parameters, ...accumulators.values(), ...node.src];
  return Object.assign(node, { operation: BACKWARD_OPERATION, pass: { forward, seeds, gradients, accumulators } });
}

function newGradient(tensor: GgmlTensor, accumulator?: GgmlTensor): GgmlTensor {
  const type = tensor.type === GGML_TYPE_F64 ? GGML_TYPE_F64 : GGML_TYPE_F32;
  const gradient = accumulator ? viewOf(accumulator) : new GgmlTensor(type, tensor.ne);
  return Object.assign(gradient, { name: `grad for ${tensor.name}` });
}

/** The roots that lie on a path from a parameter to a loss. */
function rootsBetween(
  parameters: readonly GgmlTensor[],
  losses: readonly GgmlTensor[],
  forward: readonly GgmlTensor[],
): Set<GgmlTensor> {
  const requiresGrad = new Set(parameters.map((parameter) => parameter.root));
  for (const node of forward) {
    if (isReal(node.dtype) && node.src.some((source) => source && requiresGrad.has(source.root)))
      requiresGrad.add(node.root);
  }
  const between = new Set(losses.map((loss) => loss.root));
  for (const node of forward.toReversed()) {
    if (!between.has(node.root)) continue;
    for (const source of node.src) if (source && requiresGrad.has(source.root)) between.add(source.root);
  }
  return between;
}

function checkAccumulators(nodes: readonly GgmlTensor[], given: unknown): TensorMap {
  if (given instanceof GgmlGraph) {
    const advice = `copy the forward graph with ggml_graph_dup, then call ${EXPAND}(ctx, copy, null)`;
    throw new GgmlError("USAGE", `${EXPAND}(ctx, gf, gb, keep) is ggml's older form; ${advice}`);
  }
  const list = given ?? [];
  if (!Array.isArray(list)) {
    throw new GgmlError("ARGUMENT", `${EXPAND}: grad_accs must be null or an array, not ${describeValue(given)}`);
  }
  const accumulators = new Map<GgmlTensor, GgmlTensor>();
  for (const [i, node] of nodes.entries()) {
    if (!list[i]) continue;
    const accumulator = checkTensor(EXPAND, list[i]);
    if (!isFloat(accumulator.dtype) || !sameShape(accumulator.ne, node.ne)) {
      const rule = `must hold floats in the shape of node ${i}, ${node}`;
      throw new GgmlError("SHAPE", `${EXPAND}: grad_accs[${i}] ${rule}, but it is ${accumulator}`);
    }
    accumulators.set(node, accumulator);
  }
  return accumulators;
}
