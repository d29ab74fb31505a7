import { GgmlError, refuse } from "../../base/errors.js";
import { formatShape, isDense, padShape, sameShape } from "../../graph/layout.js";
import { apply, asOp, type Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { checkShape, checkWholeBlocks } from "../../ops/checks.js";
import { inputOp } from "../../ops/leaves.js";
import { asStrided, asStridedScatter } from "../../ops/strided.js";
import { reshape } from "../../ops/views.js";
import { dtypeOf, handleCheck, typeOf } from "./arguments.js";
import { bestDevice } from "./device.js";
import { checkTensor, GgmlTensor, giveMemory, type Lowering, type Operation } from "./tensor.js";

export interface GgmlInitParams {
  /** Accepted, and never runs out. */
  readonly mem_size?: number;
  /** Accepted, and not used. */
  readonly mem_buffer?: ArrayBufferView | null;
  /** Whether new tensors are left without memory, for a buffer or an allocator to provide. */
  readonly no_alloc?: boolean;
}

/** C's `struct ggml_context`: it lists its tensors, and owns the memory that it gave them. */
export class GgmlContext {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly params: GgmlInitParams;
  /** @internal */
  tensors: GgmlTensor[] = [];
  /** @internal What its graphs and plain buffers would take in C. */
  otherBytes = 0;
  /** @internal */
  noAlloc: boolean;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(params: GgmlInitParams) {
    this.params = { ...params };
    this.noAlloc = Boolean(params.no_alloc);
  }

  /** @internal Takes in a tensor that is complete. */
  adopt(tensor: GgmlTensor): GgmlTensor {
    if (!this.noAlloc && tensor.view_src === null) giveMemory(tensor, bestDevice());
    this.tensors.push(tensor);
    return tensor;
  }
}

export const checkContext = handleCheck(GgmlContext, "context");

/** A record with dense strides, which belongs to no context yet. */
export function denseTensor(type: number, ne: readonly number[]): GgmlTensor {
  checkWholeBlocks(dtypeOf(type), checkShape(ne).toReversed());
  return new GgmlTensor(type, ne);
}

// How a C builder is defined: as a function from its sources' nodes to its result's. The same function checks the
// arguments and gives the result's shape when the builder is called, and does the work when a graph is lowered.

export interface Definition<Params> {
  /** The C function's name. */
  readonly name: string;
  /** One of the `GGML_OP_*` numbers. */
  readonly op: number;
  readonly src: readonly GgmlTensor[];
  /** Sources that follow those, and may be null. */
  readonly optional?: readonly (GgmlTensor | null)[];
  readonly params?: Params;
  readonly lower: Lowering<Params>;
  /** The result is written over this tensor, in its type, and is a view of it. */
  readonly into?: GgmlTensor;
}

/** A tensor's value, given its root's. */
export function readThrough(tensor: GgmlTensor, root: Node): Node {
  const { layout } = tensor;
  const isAll = tensor.view_src === null && sameShape(layout.shape, root.shape) && isDense(layout);
  return isAll ? root : asStrided(root, layout);
}

/** A root's value after a write to a tensor in it. */
export function writeThrough(tensor: GgmlTensor, root: Node, value: Node): Node {
  if (!sameShape(padShape(value.shape, 4), tensor.shape)) {
    refuse("SHAPE", `a result of ne${formatShape(value.shape.toReversed())} cannot be written over ${tensor}`);
  }
  if (asStrided(placeholder(tensor.root), tensor.layout).isWhole) return reshape(cast(value, root.dtype), root.shape);
  return asStridedScatter(root, value, tensor.layout);
}

export function placeholder(tensor: GgmlTensor): Node {
  const { dtype, shape } = tensor;
  return apply(inputOp, [], { dtype, shape });
}

/** Builds in the name of a C function. The core's errors give shapes outermost first, so this adds each source's `ne`. */
export function explained<T>(name: string, sources: readonly (GgmlTensor | null)[], build: () => T): T {
  try {
    return asOp(name, build);
  } catch (error) {
    const given = sources.filter((source) => source instanceof GgmlTensor);
    if (!(error instanceof GgmlError) || given.length === 0) throw error;
    throw new GgmlError(error.code, `${error.message} (given ${given.join(", ")})`, { cause: error.cause });
  }
}

/** Tries an operation on stand-ins for its sources, which checks it and gives its result's type and shape. */
function rehearse(
  { name, params, writes, lower }: Operation,
  src: readonly (GgmlTensor | null)[],
  into: GgmlTensor | undefined,
): Node {
  return explained(name, src, () => {
    const nodes = src.map((source) => (source === null ? undefined : readThrough(source, placeholder(source.root))));
    const write = (target: GgmlTensor, value: Node): Node => writeThrough(target, placeholder(target.root), value);
    const result = lower(nodes as Node[], params, (source, value) => {
      write(src[source] as GgmlTensor, value);
      writes.add(source);
    });
    if (into !== undefined) write(into, result);
    return result;
  });
}

/** A record of the same elements as another tensor. */
export function viewOf(tensor: GgmlTensor): GgmlTensor {
  const view = new GgmlTensor(tensor.type, tensor.ne);
  return Object.assign(view, { nb: [...tensor.nb], view_src: tensor.root, view_offs: tensor.view_offs });
}

export function record<Params = undefined>(ctx: GgmlContext, definition: Definition<Params>): GgmlTensor {
  const { name, op, params, lower, into, optional = [] } = definition;
  checkContext(name, ctx);
  const src = [
    ...definition.src.map((source) => checkTensor(name, source)),
    ...optional.map((source) => (source === null || source === undefined ? null : checkTensor(name, source))),
  ];
  const operation = { name, params, writes: new Set(), lower } as Operation;
  const { dtype, shape } = rehearse(operation, src, into);
  const tensor = into ? viewOf(into) : asOp(name, () => denseTensor(typeOf(dtype), shape.toReversed()));
  Object.assign(tensor.src, src);
  return ctx.adopt(Object.assign(tensor, { opNumber: op, operation }));
}

/** Changes a result after it was built, as `ggml_rope_set_offset` does. Nothing changes if the new form is refused. */
export function amend(
  caller: string,
  tensor: GgmlTensor,
  ops: readonly number[],
  change: { params?: object; src?: Record<number, GgmlTensor | null> },
): void {
  const { operation } = checkTensor(caller, tensor);
  if (operation === undefined || !ops.includes(tensor.op)) {
    throw new GgmlError(
      "ARGUMENT",
      `${caller} does not apply to ${operation ? `the result of ${operation.name}` : tensor}`,
    );
  }
  for (const source of Object.values(change.src ?? {})) if (source !== null) checkTensor(caller, source);
  const src = Object.assign([...tensor.src], change.src);
  const amended = { ...operation, params: { ...(operation.params as object), ...change.params } };
  rehearse({ ...amended, name: caller }, src, undefined);
  Object.assign(tensor, { src, operation: amended });
}
