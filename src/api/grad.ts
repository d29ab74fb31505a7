// The public side of autograd: `grad`, custom VJPs and activation checkpointing.
import { refuse } from "../base/errors.js";
import { describeValue, mapTree } from "../base/values.js";
import { isFloat } from "../dtypes/layout.js";
import { formatShape, sameShape } from "../graph/layout.js";
import { asOp, type Node, reachable } from "../graph/node.js";
import { backward } from "../ops/autograd.js";
import { accumulator, cast } from "../ops/cast.js";
import { isRecomputed, recomputed } from "../ops/checkpoint.js";
import { isReal } from "../ops/checks.js";
import { alias, full, stopGradient as stopGradientNode, stopGradientOp, withGradient } from "../ops/views.js";
import { Variable, Weights } from "./device.js";
import { flatten, type Nested, nest } from "./nested.js";
import { build, nodeOf, Tensor } from "./tensor.js";
import { type Tensors, versionsOf } from "./trace.js";

/** What `grad` returns for these parameters: a Tensor for each, and a record by name for a `Weights`. */
export type Gradients<Parameters> = Parameters extends Tensor
  ? Tensor
  : Parameters extends Weights
    ? Record<string, Tensor>
    : Parameters extends object
      ? { -readonly [K in keyof Parameters]: Gradients<Parameters[K]> }
      : Parameters;

/** The node to differentiate with respect to. For a written variable, it is the latest version that the loss uses. */
function targetFor(parameter: unknown, path: string, loss: Node): Node {
  const role = path === "" ? "the parameter" : `parameter "${path}"`;
  const node = nodeOf(parameter, role);
  if (!isFloat(node.dtype)) {
    refuse("DTYPE", `${role} is ${node.dtype}, and only floating-point tensors have gradients; leave it out`);
  }
  if (isRecomputed(node)) {
    refuse(
      "GRADIENT",
      `${role} was made inside a checkpoint, which keeps no such value; make it outside, and pass it in`,
    );
  }
  const versions = parameter instanceof Variable ? versionsOf(parameter) : [];
  if (versions.length <= 1) return node;
  const used = new Set(reachable([loss], (each) => each.inputs));
  return versions.findLast((version) => used.has(version)) ?? node;
}

/**
 * The gradient of a one-element loss for each parameter, in the same nesting, shape and dtype. A parameter that the
 * loss does not use gets zeros, and one that appears twice gets the same tensor twice. The result is more graph, so it
 * can be differentiated again. A `Weights` gets a record of gradients by name.
 */
export function grad<Parameters>(loss: Tensor, parameters: Parameters): Gradients<Parameters> {
  return asOp("grad", () => {
    const output = nodeOf(loss, "the loss");
    if (output.size !== 1)
      refuse("SHAPE", `the loss must have one element, not shape ${formatShape(output.shape)}; use .sum() or .mean()`);
    if (!isReal(output.dtype)) refuse("DTYPE", `the loss must be floating-point, not ${output.dtype}`);
    if (parameters === undefined || parameters === null)
      refuse("ARGUMENT", "needs the parameters: grad(loss, parameters)");
    const tree = mapTree(parameters, (leaf) => (leaf instanceof Weights ? Object.fromEntries(leaf) : leaf));
    const targets = new Map<unknown, Node>();
    mapTree(tree, (parameter, path) => targets.set(parameter, targetFor(parameter, path, output)));
    const gradients = backward(output, full(output.shape, 1, accumulator(output.dtype)), [...targets.values()]);
    const tensors = [...targets.values()].map(
      ({ shape, dtype }, i) => new Tensor(cast(gradients[i] ?? full(shape, 0), dtype), gradients[i] !== undefined),
    );
    const results = new Map([...targets.keys()].map((parameter, i) => [parameter, tensors[i]]));
    return mapTree(tree, (parameter) => results.get(parameter)) as Gradients<Parameters>;
  });
}

/** The same value, through which no gradient flows. */
export function stopGradient(x: Tensor): Tensor {
  return build("stopGradient", () => stopGradientNode(nodeOf(x)));
}

/** A VJP. From the output's gradient, the inputs and the output, it returns each input's gradient, or null for zero. */
export type GradientRule<Inputs extends readonly Tensor[]> = (
  g: Tensor,
  inputs: Inputs,
  output: Tensor,
) => readonly (Tensor | null)[];

/** @internal */
export const argumentNodes = (inputs: readonly Tensor[]): Node[] => inputs.map((x) => nodeOf(x, "each argument"));

/** @internal Calls a user's VJP, and checks what it returns. */
export function applyRule<Inputs extends readonly Tensor[]>(
  rule: GradientRule<Inputs>,
  g: Node,
  inputs: readonly Node[],
  output: Node,
): (Node | undefined)[] {
  const tensors = inputs.map((input) => new Tensor(input)) as readonly Tensor[] as Inputs;
  const gradients = rule(new Tensor(g), tensors, new Tensor(output));
  if (!Array.isArray(gradients) || gradients.length !== inputs.length) {
    refuse(
      "GRADIENT",
      `the rule must return an array of ${inputs.length}, a tensor or null for each input, not ${describeValue(gradients)}`,
    );
  }
  return gradients.map((gradient, i) => {
    const node = gradient === null ? undefined : nodeOf(gradient, `gradient ${i}`);
    if (node === undefined || sameShape(node.shape, inputs[i].shape)) return node;
    return refuse(
      "GRADIENT",
      `gradient ${i} has shape ${formatShape(node.shape)}, but its input has ${formatShape(inputs[i].shape)}`,
    );
  });
}

/** The nodes that a function closed over. Its arguments, `args`, are fresh aliases, so any older node was captured. */
function capturedBy(value: Node, args: readonly Node[]): Node[] {
  const isOlder = (node: Node): boolean => args.every((arg) => node.id < arg.id) || node.op.kind === "leaf";
  const inside = (node: Node): boolean => !args.includes(node) && !isOlder(node) && !node.is(stopGradientOp);
  return reachable([value], (node) => (inside(node) ? node.inputs : [])).filter(isOlder);
}

/** Fails the backward pass if a gradient is wanted for the node. */
function refuseGradient(node: Node): Node {
  return withGradient(node, [node], () =>
    refuse(
      "GRADIENT",
      "a parameter is captured by the function, where its rule cannot give it a gradient; pass it as an argument",
    ),
  );
}

/**
 * A function that computes `forward`, with `rule` as its VJP in place of those of the ops inside it. Only the arguments
 * get gradients, so pass every tensor that needs one as an argument: `grad` throws if one is captured instead.
 */
export function customGradient<Inputs extends readonly Tensor[]>(
  forward: (...inputs: Inputs) => Tensor,
  rule: GradientRule<Inputs>,
): (...inputs: Inputs) => Tensor {
  if (typeof forward !== "function" || typeof rule !== "function")
    refuse("ARGUMENT", "customGradient takes two functions");
  return (...inputs) =>
    build(forward.name || "customGradient", () => {
      const nodes = argumentNodes(inputs);
      const aliases = nodes.map((node) => alias(node));
      const inner = aliases.map((node) => new Tensor(node)) as readonly Tensor[] as Inputs;
      const value = nodeOf(forward(...inner), "the result");
      const guards = capturedBy(value, aliases).map(refuseGradient);
      return withGradient(value, [...nodes, ...guards], (g, y) => [...applyRule(rule, g, nodes, y), ...guards]);
    });
}

/**
 * Activation checkpointing: the values inside `block` are not saved for the backward pass, which recomputes them. That
 * trades one more forward pass of the block for its memory. The block may capture parameters, and use random numbers.
 * It returns a tensor, or several nested in objects and arrays.
 */
export function checkpoint<Args extends readonly unknown[], Outputs = Tensor>(
  block: (...args: Args) => Outputs & NoInfer<Tensors<Outputs>>,
): (...args: Args) => Nested<Outputs> {
  if (typeof block !== "function") refuse("ARGUMENT", `checkpoint takes a function, not ${describeValue(block)}`);
  return (...args) =>
    asOp("checkpoint", () => {
      let results = flatten(null, "result");
      const nodes = args.flatMap((arg) => (arg instanceof Tensor ? [arg.node] : []));
      const values = recomputed(nodes, () => {
        results = flatten(
          asOp(undefined, () => block(...args)),
          "result",
        );
        if (results.nodes.length === 0)
          refuse("ARGUMENT", "the block must return a Tensor, or several nested in objects and arrays");
        return results.nodes;
      });
      return nest(results, values) as Nested<Outputs>;
    });
}
