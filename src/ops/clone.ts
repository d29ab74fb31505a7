// Rebuilds part of a graph on other inputs, for activation checkpointing and for the gradients of loops.
import { sameLayout } from "../graph/layout.js";
import { apply, asOp, type Node, nextNodeId, subgraphSince } from "../graph/node.js";
import { asStrided, asStridedOp } from "./strided.js";
import { jointOp, reshape, reshapeOp, withGradientOp } from "./views.js";

type Gradients = readonly (Node | undefined)[];

/** Maps nodes to the ones that replace them, which have the same dtypes and shapes but may have other strides. */
export class Clones extends Map<Node, Node> {
  readonly of = (node: Node): Node => this.get(node) ?? node;

  /** Rebuilds a node on the clones of its inputs. */
  add(node: Node): void {
    this.set(node, this.#rebuilt(node, node.inputs.map(this.of)));
  }

  addIfAffected(node: Node): void {
    if (node.inputs.some((input) => this.has(input))) this.add(node);
  }

  #rebuilt(node: Node, inputs: readonly Node[]): Node {
    const { op, attrs, shape, userOp } = node;
    if (op === withGradientOp || op === jointOp) {
      const rule = this.#redirected(attrs as (...args: unknown[]) => Gradients);
      return asOp(userOp, () => apply(op, inputs, rule));
    }
    if (op.kind !== "view" || sameLayout(inputs[0], node.inputs[0])) return node.withInputs(inputs);
    return asOp(userOp, () => {
      if (node.is(asStridedOp)) return asStrided(inputs[0], node.attrs);
      return op === reshapeOp ? reshape(inputs[0], shape) : apply(op, inputs, attrs);
    });
  }

  /** A custom VJP may have captured the original nodes, so what it builds is rebuilt too. */
  #redirected(rule: (...args: unknown[]) => Gradients): typeof rule {
    return (...args) => {
      const firstId = nextNodeId();
      const gradients = rule(...args);
      const { inner, outer } = subgraphSince(
        firstId,
        gradients.filter((gradient) => gradient !== undefined),
      );
      const clones = new Clones(outer.filter((x) => this.has(x)).map((x) => [x, this.of(x)]));
      for (const node of inner) clones.addIfAffected(node);
      return gradients.map((gradient) => gradient && clones.of(gradient));
    };
  }
}
