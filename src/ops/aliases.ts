import { apply, type Node, type Op } from "../graph/node.js";

/** The same elements as the first input. These ops differ only in what they tell the backward pass, or people. */
function aliasOp<Attrs>(name: string, gradient: Op<Attrs>["gradient"]): Op<Attrs> {
  return { name, kind: "view", infer: ([x]) => x, gradient };
}

export const stopGradientOp: Op<undefined> = aliasOp("stopGradient", () => []);
export const stopGradient = (x: Node): Node => apply(stopGradientOp, [x]);

export const nameOp: Op<string | undefined> = aliasOp("named", (g) => [g]);
/** A new node for the same value. A gradient taken for it counts only the uses of the new node. */
export const alias = (x: Node, name?: string): Node => apply(nameOp, [x], name);

export type GradientRule = (g: Node, y: Node) => readonly (Node | undefined)[];

const withGradientOp = aliasOp<GradientRule>("withGradient", (g, node) => [undefined, ...node.attrs(g, node)]);

/** `value`, whose gradient skips the nodes that computed it, and goes by `rule` straight to `inputs`. */
export function withGradient(value: Node, inputs: readonly Node[], rule: GradientRule): Node {
  return apply(withGradientOp, [value, ...inputs], rule);
}
