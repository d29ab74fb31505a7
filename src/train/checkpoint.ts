// Checkpoints: GGUF files of parameters, model state and optimiser state. docs/training.md describes the format.
import { checkInteger, checkOptions } from "../base/checks.js";
import { messageOf } from "../base/errors.js";
import { isRecord } from "../base/values.js";
import { isExtent, storedBytes } from "../formats/tensors/lazy-tensor.js";
import { GgmlError, type Variable, Weights } from "../index.js";
import { type GgufFile, openGguf, type TensorInfo, writeGguf } from "../tensor-files.js";
import { checkOptimizer, Optimizer } from "./optimizer.js";
import { variablesOf } from "./parameters.js";

const VERSION = 3;
const VERSION_KEY = "train.version";
const USER_KEY = "train.user";
const FIT_KEY = "train.fit";
const FINGERPRINT_KEY = "train.fingerprint";
const SKIPPED_KEY = "train.optimizer.skipped";
const STATE_PREFIX = "train.state";
const OPTIMIZER_PREFIX = "train.optimizer";

/** The variables that a checkpoint holds. A `Model` is one. Each tree nests Variables or `Weights`. */
export interface CheckpointContents {
  readonly parameters: unknown;
  readonly state?: unknown;
  readonly optimizer?: Optimizer;
}

/** What a checkpoint holds beside its variables. Each count is 0 unless it is given. */
export interface CheckpointInfo {
  /** Completed steps. */
  readonly step: number;
  /** Completed epochs. */
  readonly epoch: number;
  /** Completed batches of the next epoch. */
  readonly batch: number;
  /** Anything that JSON can hold. */
  readonly user?: unknown;
}

/** Writes a GGUF file, which replaces any old one whole or not at all. Await it before the next step. */
export async function saveCheckpoint(
  path: string | URL,
  contents: CheckpointContents,
  info: Partial<CheckpointInfo> = {},
): Promise<void> {
  const counts = checkOptions(info, ["step", "epoch", "batch", "user"], "saveCheckpoint");
  // `checkOptions` drops nulls, but null is valid user data.
  await writeCheckpoint("saveCheckpoint", path, contents, { ...counts, user: info.user });
}

/**
 * Writes a checkpoint's values into variables that exist. Leave out `state` or `optimizer` to ignore that part of it.
 * A file that is damaged, of a later version, or of another model is an error, and changes nothing.
 */
export async function loadCheckpoint(path: string | URL, contents: CheckpointContents): Promise<CheckpointInfo> {
  const { info, restore } = await readCheckpoint("loadCheckpoint", path, contents);
  await restore();
  return info;
}

/** @internal `fit` and `fingerprint` are the JSON that `fit` stores in order to resume. */
export async function writeCheckpoint(
  owner: string,
  path: string | URL,
  contents: CheckpointContents,
  { step = 0, epoch = 0, batch = 0, user }: Partial<CheckpointInfo>,
  fit?: string,
  fingerprint?: string,
): Promise<void> {
  const counts = Object.entries({ step, epoch, batch }).map(([name, count]) => [
    `train.${name}`,
    checkInteger([owner, name], count, 0),
  ]);
  const tensors = new Weights(namedVariables(owner, contents));
  const skipped = await contents.optimizer?.readSkipped();
  const metadata = {
    [VERSION_KEY]: VERSION,
    ...Object.fromEntries(counts),
    [USER_KEY]: jsonOf(owner, user),
    [FIT_KEY]: fit,
    [FINGERPRINT_KEY]: fingerprint,
    [SKIPPED_KEY]: skipped?.size ? JSON.stringify(Object.fromEntries(skipped)) : undefined,
  };
  await writeGguf(path, { metadata, tensors });
}

/** @internal Reads and checks all of a file. No variable changes until `restore` is called. */
export async function readCheckpoint(
  owner: string,
  path: string | URL,
  contents: CheckpointContents,
): Promise<{ info: CheckpointInfo; fit: unknown; fingerprint: unknown; restore(): Promise<void> }> {
  const variables = namedVariables(owner, contents);
  const label = `${owner}: ${path}`;
  const file = await openGguf(path);
  try {
    const info = infoOf(label, file);
    const isWanted = ({ name }: TensorInfo): boolean =>
      (contents.state !== undefined || !name.startsWith(STATE_PREFIX)) &&
      (contents.optimizer !== undefined || !name.startsWith(OPTIMIZER_PREFIX));
    checkMatch(label, file.tensors.filter(isWanted), variables);
    const values = new Map<Variable, Uint8Array>();
    for (const [name, variable] of variables) {
      const bytes = new Uint8Array(storedBytes({ name, dtype: variable.dtype, shape: variable.shape }));
      await file.readBytes(name, bytes, 0);
      await variable.readBytes(new Uint8Array(0)); // Throws if it has been disposed of.
      values.set(variable, bytes);
    }
    const skipped = skippedIn(label, file);
    const restore = async (): Promise<void> => {
      for (const [variable, bytes] of values)
        await variable.write({ bytes, shape: variable.shape, dtype: variable.dtype });
      await contents.optimizer?.writeSkipped(skipped);
    };
    return { info, fit: readJson(label, file, FIT_KEY), fingerprint: readJson(label, file, FINGERPRINT_KEY), restore };
  } finally {
    await file.close();
  }
}

function namedVariables(owner: string, contents: CheckpointContents): Map<string, Variable> {
  const { parameters, state, optimizer } = contents ?? {};
  const named = new Map<string, Variable>();
  for (const [variable, path] of variablesOf(owner, "parameter", parameters)) {
    if (path.startsWith(STATE_PREFIX) || path.startsWith(OPTIMIZER_PREFIX)) {
      throw new GgmlError(
        "ARGUMENT",
        `${owner}: a checkpoint keeps the name "${path}" for itself; rename that parameter`,
      );
    }
    named.set(path || "parameter", variable);
  }
  if (named.size === 0)
    throw new GgmlError("ARGUMENT", `${owner}: needs { parameters, state, optimizer }, with some parameters`);
  for (const [variable, path] of variablesOf(owner, "state", state))
    named.set(path ? `${STATE_PREFIX}.${path}` : STATE_PREFIX, variable);
  // A model may have other members, so the only detectable mistake is an optimiser under another key.
  const stray = Object.keys(contents).find((key) => Reflect.get(contents, key) instanceof Optimizer);
  if (optimizer === undefined && stray !== undefined)
    throw new GgmlError("ARGUMENT", `${owner}: "${stray}" would be left out; pass it as optimizer`);
  const moments = optimizer === undefined ? [] : checkOptimizer(owner, optimizer).state;
  for (const [name, variable] of moments) named.set(`${OPTIMIZER_PREFIX}.${name}`, variable);
  return named;
}

function checkMatch(label: string, stored: readonly TensorInfo[], variables: ReadonlyMap<string, Variable>): void {
  const typeOf = ({ dtype, shape }: Omit<TensorInfo, "name">): string => `${dtype} [${shape.join(", ")}]`;
  const types = new Map(stored.map((tensor) => [tensor.name, typeOf(tensor)]));
  for (const name of new Set([...variables.keys(), ...types.keys()])) {
    const variable = variables.get(name);
    const [inFile, inModel] = [types.get(name) ?? "missing", variable === undefined ? "missing" : typeOf(variable)];
    if (inFile === inModel) continue;
    const kind = name.startsWith(OPTIMIZER_PREFIX) ? "optimiser" : "model";
    const reason = `"${name}" is ${inFile} in the file, but ${inModel} in this ${kind}`;
    throw new GgmlError("FORMAT", `${label} is a checkpoint of another ${kind}: ${reason}. Nothing was changed`);
  }
}

function infoOf(label: string, file: GgufFile): CheckpointInfo {
  if (!file.metadata.has(VERSION_KEY)) {
    throw new GgmlError(
      "FORMAT",
      `${label} is not a checkpoint, since it has no ${VERSION_KEY}; device.load reads any GGUF file`,
    );
  }
  const count = (key: string): number => {
    const value = file.metadata.get(key);
    const number = typeof value === "bigint" ? Number(value) : value;
    if (isExtent(number)) return number;
    throw new GgmlError("FORMAT", `${label} is damaged: ${key} is ${String(value)}, where a count should be`);
  };
  const version = count(VERSION_KEY);
  if (version > VERSION) {
    throw new GgmlError(
      "UNSUPPORTED",
      `${label} is a checkpoint of version ${version}, and this ggml-ts reads up to ${VERSION}; upgrade it`,
    );
  }
  return {
    step: count("train.step"),
    epoch: count("train.epoch"),
    batch: count("train.batch"),
    user: readJson(label, file, USER_KEY),
  };
}

function skippedIn(label: string, file: GgufFile): Map<string, number> {
  const counts = readJson(label, file, SKIPPED_KEY) ?? {};
  if (isRecord(counts) && Object.values(counts).every((count) => isExtent(count) && count < 2 ** 31))
    return new Map(Object.entries(counts as Record<string, number>));
  throw new GgmlError("FORMAT", `${label} is damaged: ${SKIPPED_KEY} does not hold counts of steps`);
}

function jsonOf(owner: string, user: unknown): string | undefined {
  try {
    return JSON.stringify(user);
  } catch (cause) {
    throw new GgmlError("ARGUMENT", `${owner}: the user data is not JSON: ${messageOf(cause)}`, { cause });
  }
}

function readJson(label: string, file: GgufFile, key: string): unknown {
  try {
    return file.metadata.has(key) ? JSON.parse(file.metadata.get(key) as string) : undefined;
  } catch (cause) {
    throw new GgmlError("FORMAT", `${label} is damaged: ${key} is not JSON`, { cause });
  }
}
