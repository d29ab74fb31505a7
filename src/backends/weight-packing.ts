// Decides which frozen weights a plan takes in the backend's packed layout, and converts them in place before a run.
import { slotOp } from "../plan/computation.js";
import type { SimplifiedGraph } from "../plan/simplify.js";
import type { Backend, Executable, Launch, PackingPreference } from "./backend.js";
import type { Offload } from "./offload.js";
import { type Binding, Storage } from "./storage.js";

/** For each slot, the combined preference of all its uses. A single use that needs the plain layout decides. */
export function packingPreferences(graph: SimplifiedGraph, backend: Backend, offload?: Offload): PackingPreference[] {
  const { packing } = backend;
  if (packing === undefined) return graph.slots.map(() => "plain");
  const preferences = graph.slots.map(
    ({ attrs }): PackingPreference =>
      attrs.source === "frozen" && !offload?.remoteSlots[attrs.index] ? "either" : "plain",
  );
  for (const node of graph.nodes) {
    for (let input = 0; input < node.inputs.length; input++) {
      const { storage } = node.inputs[input];
      if (!storage.is(slotOp) || preferences[storage.attrs.index] === "plain") continue;
      const runsOnBackend = !offload?.placement.capabilities.supports(node) && backend.supports(node);
      const preference = runsOnBackend ? packing.preference(node, input) : "plain";
      if (preference !== "either") preferences[storage.attrs.index] = preference;
    }
  }
  return preferences;
}

/** A weight that is already packed stays so, unless a use needs it plain. */
export function shouldBePacked({ packing }: Backend, binding: Binding, preference: PackingPreference): boolean {
  if (preference === "plain" || packing === undefined || !(binding instanceof Storage)) return false;
  return binding.packing === packing || (preference === "packed" && binding.canPack(packing));
}

export function needsRepacking(backend: Backend, bindings: readonly Binding[], packed: readonly boolean[]): boolean {
  return bindings.some((binding, slot) => hasWrongLayout(backend, binding, packed[slot]));
}

/** Unpacks the weights that must be plain, and yields a launch for each one that must be packed. */
export function* repackWeights(
  backend: Backend,
  bindings: readonly Binding[],
  packed: readonly boolean[],
): Generator<Launch, void, undefined> {
  const { packing, threads } = backend;
  // Layers repeat their shapes, so a few packers serve every weight.
  const packers = new Map<string, Executable>();
  try {
    for (const [slot, storage] of bindings.entries()) {
      if (!hasWrongLayout(backend, storage, packed[slot])) continue;
      storage.unpack();
      storage.staysPlain = !packed[slot];
      if (!packed[slot] || packing === undefined) continue;
      const key = `${storage.dtype} ${storage.shape}`;
      const executable = packers.get(key) ?? packing.packer(storage.dtype, storage.shape, threads);
      packers.set(key, executable);
      try {
        executable.bind([storage.block]);
        yield { executable, abortable: false };
        storage.packing = packing;
      } finally {
        // Only a dying worker interrupts packing. A half-packed weight is freed, so that every later use fails.
        if (storage.packing === undefined) storage.block.free();
      }
    }
  } finally {
    for (const packer of packers.values()) packer.dispose();
  }
}

function hasWrongLayout({ packing }: Backend, binding: Binding, packed: boolean): binding is Storage {
  return binding instanceof Storage && binding.packing !== (packed ? packing : undefined);
}
