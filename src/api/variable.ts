import type { RemoteStorage, Storage } from "../backends/storage.js";
import { GgmlError, refuse } from "../base/errors.js";
import { newArray } from "../dtypes/arrays.js";
import type { DType } from "../dtypes/layout.js";
import { broadcastsTo, formatShape, sameShape } from "../graph/layout.js";
import { apply, asOp, type Node, reachable } from "../graph/node.js";
import { alias, stopGradient } from "../ops/aliases.js";
import { storedAs } from "../ops/cast.js";
import { constant, stateOp } from "../ops/leaves.js";
import { setRows } from "../ops/rows.js";
import { expand } from "../ops/views.js";
import type { Device } from "./device.js";
import { type HostData, HostTensor, numbersFrom, type Result, snapshot, toHostBytes } from "./host-tensor.js";
import { nodeOf, Tensor } from "./tensor.js";
import { recordWrite, versionsOf } from "./trace.js";

/** @internal */
export interface VariableSpec {
  readonly dtype: DType;
  readonly shape: readonly number[];
  readonly frozen: boolean;
  readonly name: string | undefined;
}

/**
 * Storage on a device. As a Tensor, it stands for what it holds at that point of a program: its contents when the run
 * starts, or what the program has since written to it.
 */
export class Variable<D extends DType = DType> extends Tensor<D> {
  readonly device: Device;
  /** No program can write to a frozen variable, so a backend may keep it in the layout that is fastest to multiply. */
  readonly frozen: boolean;
  /** @internal */
  readonly leaf: Node;
  /** Undefined while it stands in for whichever variable a run will be given. */
  readonly #storage: Storage | RemoteStorage | undefined;
  readonly #name: string | undefined;
  #disposal: Promise<void> | undefined;

  /** @internal */
  constructor(device: Device, spec: VariableSpec, storage: Storage | RemoteStorage | undefined) {
    if (spec?.dtype === undefined) refuse("USAGE", "make a variable with device.variable(), not with new");
    const { dtype, shape, frozen, name } = spec;
    const owner: { variable?: Variable } = {};
    const leaf = apply(stateOp, [], { dtype, shape, frozen, owner });
    super(leaf);
    owner.variable = this;
    this.device = device;
    this.frozen = frozen;
    this.leaf = leaf;
    this.#storage = storage;
    this.#name = name;
  }

  /** @internal */
  static isAnyUsedBy(result: Tensor, variables: Iterable<Variable>): boolean {
    const used = new Set(reachable([result.node], (node) => node.inputs));
    return [...variables].some((variable) => used.has(variable.leaf));
  }

  /** @internal */
  static usedBy(result: Tensor): Variable[] {
    return reachable([result.node], (node) => node.inputs).flatMap((node) => Variable.of(node) ?? []);
  }

  /** @internal */
  static of(leaf: Node): Variable | undefined {
    return leaf.is(stateOp) ? (leaf.attrs.owner as { variable: Variable }).variable : undefined;
  }

  /** @internal */
  override get node(): Node {
    if (this.#disposal !== undefined || this.device.runtime.isDisposed)
      refuse("DISPOSED", `${this} has been disposed of`);
    return versionsOf(this).at(-1) as Node;
  }

  /** @internal */
  get storage(): Storage | RemoteStorage {
    if (this.#disposal !== undefined) throw new GgmlError("DISPOSED", `${this} has been disposed of`);
    if (this.#storage !== undefined) return this.#storage;
    throw new GgmlError(
      "USAGE",
      `${this} only stands for an argument of run(), inside the compiled function that got it`,
    );
  }

  override get name(): string | undefined {
    return this.#name;
  }

  /**
   * Inside a compiled function: gives the variable a new value, which the rest of the function sees. All of a run's
   * assignments are applied together at its end, so an aborted or failed run applies none. No gradient flows through.
   */
  assign(value: Tensor | number): void {
    asOp("assign", () => {
      this.#checkWritable();
      const source =
        typeof value === "number"
          ? constant(value, this.dtype === "f64" || this.dtype === "i32" ? this.dtype : "f32")
          : nodeOf(value, "the value");
      if (source.rank > this.rank || !broadcastsTo(source.shape, this.shape)) {
        refuse("SHAPE", `a value of shape ${formatShape(source.shape)} does not fit ${this}`);
      }
      recordWrite(this, stopGradient(storedAs(expand(source, this.shape), this.dtype)), false);
    });
  }

  /**
   * Inside a compiled function: replaces rows in place, as `withRows` describes. This is how a KV cache grows. The
   * rows are written during the run, so after an aborted or failed one, any of them may hold old or new values.
   */
  setRows(indices: Tensor, values: Tensor): void {
    asOp("setRows", () => {
      this.#checkWritable();
      recordWrite(this, alias(setRows(this.node, nodeOf(indices, "the indices"), nodeOf(values, "the values"))), true);
    });
  }

  /** Its values, once the runs that were started before this call are over. */
  async read(): Promise<Result<D>> {
    const { dtype, shape, byteLength } = this.storage;
    const bytes = newArray(Uint8Array, byteLength);
    await this.readBytes(bytes, 0);
    return new HostTensor(dtype, shape, numbersFrom(dtype, bytes)) as Result<D>;
  }

  /** Fills `target` with its bytes as a file would store them, from `byteOffset` on. */
  async readBytes(target: Uint8Array, byteOffset = 0): Promise<void> {
    const { storage } = this;
    if (!(target instanceof Uint8Array)) throw new GgmlError("ARGUMENT", "readBytes fills a Uint8Array");
    if (!(Number.isInteger(byteOffset) && byteOffset >= 0 && byteOffset + target.length <= storage.byteLength)) {
      throw new GgmlError(
        "INDEX",
        `${target.length} bytes from ${byteOffset} lie outside the ${storage.byteLength} of ${this}`,
      );
    }
    await this.device.runtime.enqueue(() => storage.read(target, byteOffset));
  }

  /** Replaces its values, in turn with the device's runs. The data is copied at the call. Frozen variables allow this. */
  async write(data: HostData): Promise<void> {
    const { storage } = this;
    const { runtime } = this.device;
    const given = asOp("write", () => toHostBytes("the data", data, this.dtype));
    const fits = ArrayBuffer.isView(data)
      ? given.bytes.length === storage.byteLength
      : sameShape(given.shape, this.shape);
    if (!fits || given.dtype !== this.dtype) {
      const code = fits ? "DTYPE" : "SHAPE";
      throw new GgmlError(code, `write: ${given.dtype} of shape ${formatShape(given.shape)} does not fit ${this}`);
    }
    const bytes = runtime.isIdle ? given.bytes : snapshot(given.bytes);
    await runtime.enqueue(() => storage.write(bytes));
  }

  /** Frees its memory, once the runs that were started before this call are over. */
  async dispose(): Promise<void> {
    this.#disposal ??= this.device.runtime.release(this.storage);
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #checkWritable(): void {
    if (this.frozen) refuse("USAGE", `${this} is frozen; load it with { frozen: false } to train it`);
  }
}
