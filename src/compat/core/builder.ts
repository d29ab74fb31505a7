// Contexts, and how op builders add tensors to them.
//
// A builder is defined by its lowering: a function from its sources' nodes to its result's node. Calling the builder
// runs the lowering on placeholders, which checks the arguments and infers the result's type and shape. Computing a
// graph runs it again, on the real values.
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
import { allocateStorage, checkTensor, GgmlTensor, type Lowering, type Operation } from "./tensor.js";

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
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal */
  readonly params: GgmlInitParams;
  /** @internal */
  tensors: GgmlTensor[] = [];
  /** @internal Bytes that its graphs and plain buffers would take in C, for `ggml_used_mem`. */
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

  /** @internal Adds a finished tensor, and allocates it unless `no_alloc` is set. */
  adopt(tensor: GgmlTensor): GgmlTensor {
    if (!this.noAlloc && tensor.view_src === null) allocateStorage(tensor, bestDevice());
    this.tensors.push(tensor);
    return tensor;
  }
}

export const checkContext = handleCheck(GgmlContext, "context");

/** A contiguous tensor that belongs to no context yet. */
export function denseTensor(type: number, ne: readonly number[]): GgmlTensor {
  checkWholeBlocks(dtypeOf(type), checkShape(ne).toReversed());
  return new GgmlTensor(type, ne);
}

export interface OpDefinition<Params> {
  /** The C function's name. */
  readonly name: string;
  /** One of the `GGML_OP_*` numbers. */
  readonly op: number;
  readonly src: readonly GgmlTensor[];
  /** Further sources, which may be null. */
  readonly optional?: readonly (GgmlTensor | null)[];
  readonly params?: Params;
  readonly lower: Lowering<Params>;
  /** For an in-place op: the result overwrites this tensor, in its type, and is a view of it. */
  readonly into?: GgmlTensor;
}

export function buildOp<Params = undefined>(ctx: GgmlContext, definition: OpDefinition<Params>): GgmlTensor {
  const { name, op, params, lower, into, optional = [] } = definition;
  checkContext(name, ctx);
  const src = [
    ...definition.src.map((source) => checkTensor(name, source)),
    ...optional.map((source) => (source === null || source === undefined ? null : checkTensor(name, source))),
  ];
  const operation = { name, params, writes: new Set(), lower } as Operation;
  const { dtype, shape } = dryRun(operation, src, into);
  const tensor = into ? viewOf(into) : asOp(name, () => denseTensor(typeOf(dtype), shape.toReversed()));
  Object.assign(tensor.src, src);
  return ctx.adopt(Object.assign(tensor, { opNumber: op, operation }));
}

/** The operation of a tensor that must be the result of one of `ops`. */
export function operationOf<Params>(caller: string, tensor: GgmlTensor, ops: readonly number[]): Operation<Params> {
  const { operation } = checkTensor(caller, tensor);
  if (operation !== undefined && ops.includes(tensor.op)) return operation as Operation<Params>;
  const subject = operation ? `the result of ${operation.name}` : tensor;
  throw new GgmlError("ARGUMENT", `${caller} does not apply to ${subject}`);
}

/** Changes an op after it was built, as `ggml_rope_set_offset` does. If the new form is invalid, nothing changes. */
export function amendOp(
  caller: string,
  tensor: GgmlTensor,
  ops: readonly number[],
  change: { params?: object; src?: Record<number, GgmlTensor | null> },
): void {
  const operation = operationOf(caller, tensor, ops);
  for (const source of Object.values(change.src ?? {})) if (source !== null) checkTensor(caller, source);
  const src = Object.assign([...tensor.src], change.src);
  const amended = { ...operation, params: { ...(operation.params as object), ...change.params } };
  dryRun({ ...amended, name: caller }, src, undefined);
  Object.assign(tensor, { src, operation: amended });
}

/** Runs a lowering on placeholders, to check it, infer its result and find which sources it mutates. */
function dryRun(
  { name, params, writes, lower }: Operation,
  src: readonly (GgmlTensor | null)[],
  into: GgmlTensor | undefined,
): Node {
  return withSourcesInErrors(name, src, () => {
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

/** Runs `build` as the C function `name`. Errors give shapes outermost first, so each source's `ne` is appended. */
export function withSourcesInErrors<T>(name: string, sources: readonly (GgmlTensor | null)[], build: () => T): T {
  try {
    return asOp(name, build);
  } catch (error) {
    const given = sources.filter((source) => source instanceof GgmlTensor);
    if (!(error instanceof GgmlError) || given.length === 0) throw error;
    throw new GgmlError(error.code, `${error.message} (given ${given.join(", ")})`, { cause: error.cause });
  }
}

/** A view of all of a tensor. */
export function viewOf(tensor: GgmlTensor): GgmlTensor {
  const view = new GgmlTensor(tensor.type, tensor.ne);
  return Object.assign(view, { nb: [...tensor.nb], view_src: tensor.root, view_offs: tensor.view_offs });
}

export function placeholder(tensor: GgmlTensor): Node {
  const { dtype, shape } = tensor;
  return apply(inputOp, [], { dtype, shape });
}

/** A tensor's value, given its root's value. */
export function readThrough(tensor: GgmlTensor, root: Node): Node {
  const { layout } = tensor;
  const isWholeRoot = tensor.view_src === null && sameShape(layout.shape, root.shape) && isDense(layout);
  return isWholeRoot ? root : asStrided(root, layout);
}

/** The root's value after `value` is written to `tensor`. */
export function writeThrough(tensor: GgmlTensor, root: Node, value: Node): Node {
  if (!sameShape(padShape(value.shape, 4), tensor.shape)) {
    refuse("SHAPE", `a result of ne${formatShape(value.shape.toReversed())} cannot be written over ${tensor}`);
  }
  if (asStrided(placeholder(tensor.root), tensor.layout).isWhole) return reshape(cast(value, root.dtype), root.shape);
  return asStridedScatter(root, value, tensor.layout);
}
