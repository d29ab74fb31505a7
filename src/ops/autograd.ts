// Reverse-mode automatic differentiation. The backward pass applies each op's VJP (its `gradient`) from the newest node
// to the oldest, and its results are ordinary nodes, so it can be differentiated again. A loop is one node of the pass
// around it, and its body has a pass of its own.
import { refuse } from "../base/errors.js";
import { asGradient, enclosingLoop, type Node, type OpCall, reachable } from "../graph/node.js";
import { isReal } from "./checks.js";
import { GradientSums, Views } from "./gradient-sums.js";
import { reverseLoop } from "./reverse-loop.js";
import { carriesOf, carryOp, endOp, itemOp } from "./scan.js";
import { alias, jointOp, jointResultOp, stopGradientOp } from "./views.js";

/**
 * The gradient of `sum(output * seed)` for each target. Gradients are f32 or f64, whatever the values' dtypes.
 * Undefined means zero.
 */
export function backward(output: Node, seed: Node, targets: readonly Node[]): (Node | undefined)[] {
  return backwardFrom([[output, seed]], targets);
}

/** `backward` of the sum over several outputs. */
export function backwardFrom(
  seeds: readonly (readonly [output: Node, seed: Node])[],
  targets: readonly Node[],
): (Node | undefined)[] {
  const pass = new BackwardPass(
    seeds.map(([output]) => output),
    new Set(targets),
  );
  const sums = new GradientSums(pass.views);
  for (const [output, seed] of seeds) sums.add(output, seed);
  pass.run(undefined, sums);
  return targets.map((target) => sums.get(target));
}

/** The VJP of a fused op, by differentiating a composition that gives the same value. */
export function gradientThrough(
  g: Node,
  inputs: readonly Node[],
  compose: (inputs: readonly Node[]) => Node,
): (Node | undefined)[] {
  const aliases = inputs.map((input) => alias(input));
  return backward(compose(aliases), g, aliases);
}

class BackwardPass {
  readonly views: Views;
  readonly #onPath: ReadonlySet<Node>;
  /** The nodes of each loop's body, oldest first. Undefined has the rest, including those of loops that are still open. */
  readonly #bodies = new Map<Node | undefined, Node[]>([[undefined, []]]);
  /** For each loop's end and each joint VJP, its results that have a gradient. */
  readonly #results = new Map<Node, Map<Node, Node>>();
  readonly #calls = new Map<OpCall | undefined, OpCall>();

  constructor(outputs: readonly Node[], targets: ReadonlySet<Node>) {
    // Nothing older than every target can depend on one.
    const oldest = [...targets].reduce((id, target) => Math.min(id, target.id), Number.POSITIVE_INFINITY);
    const nodes = reachable(outputs, (node) => (node.id > oldest ? node.inputs : []));
    const ends = nodes.filter((node) => node.is(endOp));
    const dependents = dependentsOf(targets, nodes);
    this.#onPath = ends.length > 0 ? withoutDeadCarries(dependents, outputs, ends) : dependents;
    for (const { loop } of ends) this.#bodies.set(loop, []);
    const onPath = nodes.filter((node) => this.#onPath.has(node) || node.is(endOp));
    for (const node of onPath) {
      const loop = node.is(endOp) ? enclosingLoop(node.inputs[0]) : node.loop;
      (this.#bodies.get(loop) ?? this.#bodies.get(undefined))?.push(node);
    }
    if ([...targets].some(({ loop }) => loop !== undefined && this.#bodies.has(loop))) {
      refuse("GRADIENT", "a tensor from the body of a scan has no gradient outside it; pass it in as a sequence");
    }
    this.views = new Views(onPath, targets);
  }

  run(loop: Node | undefined, sums: GradientSums): void {
    const nodes = this.#bodies.get(loop) as Node[];
    for (let i = nodes.length - 1; i >= 0; i--) {
      const node = nodes[i];
      const g = node.is(endOp) ? undefined : sums.get(node);
      if (g === undefined && !this.#results.has(node)) continue;
      const call = this.#calls.get(node.call) ?? {
        name: gradientName(node.call?.name ?? node.userOp),
        isGradient: true,
      };
      this.#calls.set(node.call, call);
      asGradient(gradientName(node.userOp), call, () => {
        if (g === undefined) this.#visitJointly(node, sums);
        else this.#visit(node, g, loop, sums);
      });
    }
  }

  #visit(node: Node, g: Node, loop: Node | undefined, sums: GradientSums): void {
    const { op, inputs } = node;
    if (!inputs.some((input) => this.#onPath.has(input))) return;
    if (op.loopRole === "result" || op === jointResultOp) {
      const source = inputs[op === jointResultOp ? 1 : 0];
      this.#results.set(source, (this.#results.get(source) ?? new Map()).set(node, g));
    } else if (op === carryOp || op === itemOp) {
      if (node.loop !== loop) refuse("GRADIENT", "in the body of a scan, no gradient passes its carry or its items");
    } else {
      if (op.gradient === undefined)
        refuse("GRADIENT", `the op "${op.name}" has no gradient; give it one, or put stopGradient after it`);
      const ofBase = this.views.termOfBase(node, g);
      if (ofBase) sums.add(...ofBase);
      else
        this.#addAll(
          inputs,
          op.gradient(g, node, (input) => this.#onPath.has(input)),
          sums,
        );
    }
  }

  #visitJointly(node: Node, sums: GradientSums): void {
    const results = this.#results.get(node) as Map<Node, Node>;
    if (node.is(jointOp)) {
      const gradients: Node[] = [];
      for (const [result, g] of results) gradients[result.attrs as number] = g;
      this.#addAll(node.inputs.slice(1), node.attrs(gradients), sums);
      return;
    }
    const head = (node as Node).inputs[0];
    reverseLoop(node, results, sums, {
      views: this.views,
      onPath: this.#onPath,
      nodes: this.#bodies.get(head) as Node[],
      run: (inner) => this.run(head, inner),
    });
  }

  #addAll(inputs: readonly Node[], gradients: readonly (Node | undefined)[], sums: GradientSums): void {
    for (let i = 0; i < gradients.length; i++) {
      const gradient = gradients[i];
      if (gradient !== undefined && this.#onPath.has(inputs[i])) sums.add(inputs[i], gradient);
    }
  }
}

/** The targets among these nodes, which are oldest first, and the others to which a gradient can flow from one. */
function dependentsOf(targets: ReadonlySet<Node>, nodes: readonly Node[]): Set<Node> {
  const dependents = new Set<Node>();
  const isDependent = (node: Node): boolean => dependents.has(node);
  for (let i = 0; i < nodes.length; i++) {
    const node = nodes[i];
    if (isReal(node.dtype) && (targets.has(node) || (!node.is(stopGradientOp) && node.inputs.some(isDependent))))
      dependents.add(node);
    if (!node.is(endOp)) continue;
    // A carry also depends on its next value, so the body is walked until no further carry joins.
    const joining = carriesOf(node).filter(({ carry, next }) => isDependent(next) && !isDependent(carry));
    for (const { carry } of joining) dependents.add(carry);
    if (joining.length > 0) i = nodes.lastIndexOf(node.inputs[0], i);
  }
  return dependents;
}

/**
 * The dependents that the outputs' gradients reach. A loop's end reads every carry, even one that only keeps a metric. Its
 * gradient must be absent and not zero, since its ops may have no VJP, or an infinite slope that turns zero into NaN.
 */
function withoutDeadCarries(dependents: ReadonlySet<Node>, outputs: readonly Node[], ends: readonly Node[]): Set<Node> {
  const nextOf = new Map(ends.flatMap(carriesOf).map(({ carry, next }) => [carry, next]));
  // A joint VJP lists the inputs of all its results. Those of one result are reached through its value.
  const sourcesOf = (node: Node): readonly Node[] => {
    const next = nextOf.get(node);
    return node.op === jointOp ? [] : next ? [...node.inputs, next] : node.inputs;
  };
  const isDependent = (node: Node): boolean => dependents.has(node);
  return new Set(reachable(outputs.filter(isDependent), (node) => sourcesOf(node).filter(isDependent)));
}

const gradientName = (op: string): string => (op.startsWith("gradient of ") ? op : `gradient of ${op}`);
