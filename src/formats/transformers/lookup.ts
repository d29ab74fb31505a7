// Finds the tensors of a transformers checkpoint by name, and compares them.
import { throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { TensorInfo, TensorSource } from "../../dtypes/layout.js";
import { storedBytes } from "../tensors/lazy-tensor.js";

/** Other suffixes under which PyTorch and transformers have saved the same tensors. */
const NAME_ALIASES = [
  [".weight_g", ".parametrizations.weight.original0"],
  [".weight_v", ".parametrizations.weight.original1"],
  ["embed_out.weight", "lm_head.weight"],
  ["LayerNorm.weight", "LayerNorm.gamma"],
  ["LayerNorm.bias", "LayerNorm.beta"],
];

export type FindTensor<T extends TensorInfo = TensorInfo> = (name: string) => T | undefined;

/** @param optionalPrefix The prefix of every name, which a checkpoint saved without its head omits. */
export function tensorFinder<T extends TensorInfo>(tensors: readonly T[], optionalPrefix: string): FindTensor<T> {
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
  return (name) => {
    if (byName.has(name)) return byName.get(name);
    const names = [name, ...NAME_ALIASES.filter(([usual]) => name.endsWith(usual)).map(([a, b]) => name.replace(a, b))];
    const bare = names
      .filter((each) => each.startsWith(optionalPrefix))
      .map((each) => each.slice(optionalPrefix.length));
    return [...names, ...bare].map((each) => byName.get(each)).find((tensor) => tensor !== undefined);
  };
}

const COMPARE_CHUNK_BYTES = 2 ** 21;

/** Compares two tensors' bytes. transformers ties a stored output layer to the embedding only if they are equal. */
export async function isCopy(
  checkpoint: TensorSource,
  tensors: readonly [TensorInfo, TensorInfo],
  signal: AbortSignal | undefined,
): Promise<boolean> {
  const [first, second] = tensors;
  if (first.dtype !== second.dtype || String(first.shape) !== String(second.shape)) return false;
  const size = storedBytes(first);
  const [ours, theirs] = tensors.map(() => new Int32Array(Math.ceil(Math.min(size, COMPARE_CHUNK_BYTES) / 4)));
  for (let start = 0; start < size; start += COMPARE_CHUNK_BYTES) {
    const length = Math.min(COMPARE_CHUNK_BYTES, size - start);
    await Promise.all(
      [ours, theirs].map(({ buffer }, i) =>
        checkpoint.readBytes(tensors[i].name, new Uint8Array(buffer, 0, length), start),
      ),
    );
    // Beyond a short last chunk, both buffers still hold the previous chunk, which was equal.
    if (!areEqual(ours, theirs)) return false;
    await yieldIfDue();
    throwIfAborted(signal);
  }
  return true;
}

function areEqual(a: Int32Array, b: Int32Array): boolean {
  for (let i = 0; i < a.length; i++) if (a[i] !== b[i]) return false;
  return true;
}
