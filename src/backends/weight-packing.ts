// Decides which frozen weights a plan takes in the backend's packed layout, and converts them in place before a run.
import { slotOp } from "../plan/computation.js";
import type { SimplifiedGraph } from "../plan/simplify.js";
import type { Backend, Launch, PackingPreference } from "./backend.js";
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

/**
 * Unpacks the weights that must be plain, and yields a launch for those that must be packed.
 * @param meanwhile Work for this thread, while the others start on the packing.
 */
export function* repackWeights(
  backend: Backend,
  bindings: readonly Binding[],
  packed: readonly boolean[],
  meanwhile: Iterable<undefined>,
): Generator<Launch | undefined, void, undefined> {
  const { packing, threads } = backend;
  const toPack = new Set<Storage>();
  for (let slot = 0; slot < bindings.length; slot++) {
    const storage = bindings[slot];
    if (!hasWrongLayout(backend, storage, packed[slot])) continue;
    storage.unpack();
    storage.staysPlain = !packed[slot];
    if (packed[slot]) toPack.add(storage);
  }
  if (packing === undefined || toPack.size === 0) return yield* meanwhile;

  const weights = [...toPack];
  const executable = yield* packing.packer(weights, threads);
  let isFinished = false;
  function* finish(): Generator<Launch, void, undefined> {
    if (isFinished) return;
    isFinished = true;
    try {
      yield { executable, abortable: false };
      for (const weight of weights) weight.packing = packing;
    } finally {
      // Only a dying worker interrupts packing. Half-packed weights are freed, so that every later use fails.
      for (const weight of weights) if (weight.packing === undefined) weight.block.free();
    }
  }
  try {
    executable.bind(weights.map(({ block }) => block));
    const isDone = executable.start?.();
    try {
      for (const pause of meanwhile) {
        // Until it is finished, the job keeps the thread pool from other devices.
        if (isDone?.()) yield* finish();
        yield pause;
      }
    } finally {
      yield* finish();
    }
  } finally {
    executable.dispose();
  }
}

function hasWrongLayout({ packing }: Backend, binding: Binding, packed: boolean): binding is Storage {
  return binding instanceof Storage && binding.packing !== (packed ? packing : undefined);
}
