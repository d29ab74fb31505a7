// One sequence's state: each layer's variables, and the means to take them back to an earlier token.
//
// A full KV cache goes back for free. The rest is lossy: a window's ring overwrites its oldest tokens, and a recurrent
// state stands for one length only. So a few lengths have snapshots, and going back restores the latest that fits and
// replays the tokens after it. Snapshots are copy-on-write: a part is saved only when a run is about to lose it.
import { throwIfAborted } from "../base/errors.js";
import { GgmlError, type Variable } from "../index.js";
import { storedBytes, type TensorInfo } from "../tensor-files.js";
import { type LayerState, ringRows } from "./chunk.js";
import { type ChunkObserver, type FeedRequest, type Forward, feedInChunks } from "./forward.js";
import { type LayerCache, layerCaches } from "./language-network.js";
import type { LoadedModel } from "./load.js";
import { staysOnCpu } from "./weights/load.js";

export type CacheType = "f32" | "f16" | "q8_0";

const Q8_0_BLOCK_SIZE = 32;
/** Between the fewest and the most, a session keeps as many as fit in this share of the weights' bytes, or in `bytes`. */
const SNAPSHOTS = { fewest: 2, most: 4, share: 0.1, bytes: 2 ** 25 };

interface VariableSpec {
  readonly dtype: CacheType;
  readonly shape: readonly number[];
}

/** Lays out the state of a session, with variables from `create`. */
export function layerStates(
  { network, isCausal }: LoadedModel,
  contextLength: number,
  dtype: CacheType,
  create: (spec: VariableSpec, layer: number) => Variable,
): LayerState[] {
  return layerCaches(network).map(({ heads, headSize = 0, window, convolution, recurrent }, layer): LayerState => {
    if (dtype === "q8_0" && headSize % Q8_0_BLOCK_SIZE !== 0) {
      const rule = `a q8_0 cache needs a head size that is a multiple of ${Q8_0_BLOCK_SIZE}`;
      throw new GgmlError("UNSUPPORTED", `${rule}, and this model's is ${headSize}; use f16`);
    }
    const rows = window && isCausal ? Math.min(ringRows(window), contextLength) : contextLength;
    const kv = (count: number): Variable => create({ dtype, shape: [count, rows, headSize] }, layer);
    const f32 = (...shape: number[]): Variable => create({ dtype: "f32", shape }, layer);
    return {
      ...(heads && { keys: kv(heads), values: kv(heads) }),
      ...(convolution && convolution.size > 1 && { history: f32(convolution.size - 1, convolution.channels) }),
      ...(recurrent && { recurrent: f32(1, ...recurrent) }),
    };
  });
}

/** Variables that lose their earlier tokens together: the rings of one window, or all the recurrent states. */
interface LossyPart {
  readonly variables: Variable[];
  /** The length up to which it loses nothing, and how many tokens back it can go after that: 0 for recurrent states. */
  readonly capacity: number;
  readonly reach: number;
  /** The least length that it can go back to now. */
  earliest: number;
  /** The buffers of a dropped snapshot, for the next. The garbage collector would free them too late. */
  spare?: readonly Uint8Array[];
}

function lossyParts(states: readonly LayerState[], layers: readonly LayerCache[], contextLength: number): LossyPart[] {
  const parts = new Map<number, LossyPart>();
  const add = (variable: Variable | undefined, capacity: number, window: number): void => {
    if (variable === undefined || capacity >= contextLength) return;
    const part = parts.get(window) ?? {
      variables: [],
      capacity,
      reach: capacity && capacity - window + 1,
      earliest: 0,
    };
    part.variables.push(variable);
    parts.set(window, part);
  };
  for (const [layer, { keys, values, history, recurrent }] of states.entries()) {
    for (const variable of [history, recurrent]) add(variable, 0, 0);
    for (const ring of [keys, values]) add(ring, ring?.shape[1] as number, layers[layer].window as number);
  }
  return [...parts.values()];
}

const zeroBytes = ({ dtype, shape }: Variable): Uint8Array => new Uint8Array(storedBytes({ name: "", dtype, shape }));

function snapshotLimit({ weights }: LoadedModel, parts: readonly LossyPart[]): number {
  const bytesOf = (tensors: readonly Omit<TensorInfo, "name">[]): number =>
    tensors.reduce((sum, { dtype, shape }) => sum + storedBytes({ name: "", dtype, shape }), 0);
  const { fewest, most, share, bytes } = SNAPSHOTS;
  const budget = Math.max(bytes, share * bytesOf(weights.flatMap(({ tensors }) => tensors)));
  const fitting = Math.floor(budget / bytesOf(parts.flatMap(({ variables }) => variables)));
  return Math.max(fewest, Math.min(most, fitting));
}

interface Snapshot {
  readonly length: number;
  /** A part that is not here can still go back to `length` itself. */
  readonly saved: Map<LossyPart, { readonly contents: readonly Uint8Array[]; readonly earliest: number }>;
}

export interface AppendOptions {
  /** Whether every token's result is wanted, or only the last one's. */
  readonly allRows: boolean;
  readonly signal?: AbortSignal;
  /**
   * The length that the caller is likely to go back to. `"end"` guesses: the end of several tokens, and the end of a
   * replay, since what was gone back to once may be again.
   */
  readonly snapshotAt?: number | "end";
}

interface AppendRequest extends AppendOptions, Pick<FeedRequest, "tokens" | "targets" | "sequenceLength"> {
  /** The tokens before these: any prefix of what earlier calls appended. */
  readonly past: readonly number[];
}

/** The model holds its open states, and not their sessions, so that an unreachable session is collected and frees its own. */
export class SequenceState {
  readonly contextLength: number;
  readonly layers: readonly LayerState[];
  readonly #loaded: LoadedModel;
  readonly #open: Set<SequenceState>;
  readonly #variables: Variable[] = [];
  readonly #parts: readonly LossyPart[];
  /** In order of length. */
  #snapshots: Snapshot[] = [];
  /** How many tokens the variables stand for. */
  #length = 0;
  /** Whether those were computed for a sequence longer than the network's `recomputesPast`. */
  #isLong = false;
  #activeCall: Promise<void> | undefined;

  constructor(loaded: LoadedModel, open: Set<SequenceState>, contextLength: number, dtype: CacheType) {
    const { device, network, gpuLayers } = loaded;
    const layers = layerCaches(network);
    this.contextLength = contextLength;
    this.#loaded = loaded;
    this.#open = open;
    try {
      this.layers = layerStates(loaded, contextLength, dtype, (spec, layer) => {
        this.#variables.push(device.variable(spec, { onCpu: staysOnCpu(layer, layers.length, gpuLayers) }));
        return this.#variables.at(-1) as Variable;
      });
    } catch (error) {
      void this.dispose();
      throw error;
    }
    this.#parts = lossyParts(this.layers, layers, contextLength);
    open.add(this);
  }

  get isOpen(): boolean {
    return this.#open.has(this);
  }

  /** Runs the tokens, and passes on each chunk's result with its range of them. */
  async append(forward: Forward, request: AppendRequest, consume: ChunkObserver["consume"]): Promise<void> {
    // An aborted call may still be finishing a run.
    while (this.#activeCall) await this.#activeCall.catch(() => {});
    throwIfAborted(request.signal);
    this.#activeCall = this.#append(forward, request, consume).finally(() => {
      this.#activeCall = undefined;
    });
    await this.#activeCall;
  }

  async dispose(): Promise<void> {
    this.#open.delete(this);
    this.#snapshots = [];
    for (const part of this.#parts ?? []) part.spare = undefined;
    await Promise.all(this.#variables.map((variable) => variable.dispose()));
  }

  async #append(forward: Forward, request: AppendRequest, consume: ChunkObserver["consume"]): Promise<void> {
    const { tokens, targets, allRows, signal, snapshotAt } = request;
    const [from, to] = [request.past.length, request.past.length + tokens.length];
    const { sequenceLength = to } = request;
    const { network, isCausal: causal } = this.#loaded;
    const isLong = sequenceLength > (network.recomputesPast ?? Number.POSITIVE_INFINITY);
    const start = this.#restorableLength(isLong === this.#isLong ? from : 0);
    // Copied now, since the session may change `past` as soon as this call is aborted.
    const all = request.past.slice(start).concat(tokens);
    const allTargets = targets && all.slice(1, from - start + 1).concat(targets);
    this.#isLong = isLong;
    this.#length = start;
    this.#snapshots = this.#snapshots.filter(({ length }) => length <= start);
    if (this.#parts.some(({ earliest }) => earliest > start)) await this.#restore(start);

    const wanted = snapshotAt === "end" ? [start < from ? from : 0, tokens.length > 1 ? to : 0] : [snapshotAt ?? 0];
    const lengths = this.#parts.length > 0 && causal ? wanted.filter((length) => length > 0 && length >= start) : [];
    for (const length of lengths) this.#addSnapshot(length);
    // A recurrent state can be saved only between runs.
    const stops = this.#parts.some(({ reach }) => reach === 0) ? lengths : [];
    for (const end of [allRows ? from : 0, ...stops, to].sort((a, b) => a - b)) {
      const past = this.#length;
      if (end <= past) continue;
      const span: FeedRequest = {
        tokens: all.slice(past - start, end - start),
        targets: allTargets?.slice(past - start, end - start),
        cache: this.layers,
        contextLength: this.contextLength,
        past,
        sequenceLength,
        allRows: allRows && end > from,
        causal,
      };
      await feedInChunks(forward, span, signal, {
        beforeRun: (written) => (this.#parts.length > 0 ? this.#saveBeforeWriting(written) : undefined),
        consume: (result, offset, count) => {
          this.#length += count;
          for (const each of this.#parts) if (each.reach === 0) each.earliest = this.#length;
          if (allRows ? end > from : this.#length === to) consume(result, past + offset - from, count);
        },
      });
    }
  }

  /** The most tokens, up to `limit`, that the state can stand for without a run. */
  #restorableLength(limit: number): number {
    const length = Math.min(limit, this.#length);
    if (this.#parts.every(({ earliest }) => earliest <= length)) return length;
    return this.#snapshots.findLast((snapshot) => snapshot.length <= length)?.length ?? 0;
  }

  /** Takes the lossy parts back to the last snapshot, which is at `length`, or to the start. */
  async #restore(length: number): Promise<void> {
    for (const part of this.#parts.filter(({ earliest }) => earliest > length)) {
      const saved = this.#snapshots.at(-1)?.saved.get(part);
      part.earliest = Number.POSITIVE_INFINITY;
      // An empty ring needs no clearing, since only the rows that have been written are read.
      for (const [i, variable] of saved || part.reach === 0 ? part.variables.entries() : []) {
        const { dtype, shape } = variable;
        await variable.write({ dtype, shape, bytes: saved?.contents[i] ?? zeroBytes(variable) });
      }
      part.earliest = saved?.earliest ?? 0;
    }
  }

  /** The last two snapshots always stay. Of the others, the one that saves the shortest replay goes. */
  #addSnapshot(length: number): void {
    const snapshots = this.#snapshots;
    if (snapshots.at(-1)?.length === length) return;
    snapshots.push({ length, saved: new Map() });
    if (snapshots.length <= snapshotLimit(this.#loaded, this.#parts)) return;
    const gaps = snapshots.slice(0, -2).map((each, i) => each.length - (snapshots[i - 1]?.length ?? 0));
    const [dropped] = snapshots.splice(gaps.indexOf(Math.min(...gaps)), 1);
    for (const [part, { contents }] of dropped.saved) {
      if (!snapshots.some(({ saved }) => saved.get(part)?.contents === contents)) part.spare = contents;
    }
  }

  /** Saves what snapshots would lose to a run that writes the positions below `end`, and counts that as lost. */
  async #saveBeforeWriting(end: number): Promise<void> {
    for (const part of this.#parts) {
      const { variables, capacity, reach, earliest } = part;
      if (end <= capacity) continue;
      const losing = this.#snapshots.filter(
        ({ length, saved }) => length <= this.#length && length < end - reach && !saved.has(part),
      );
      if (losing.length > 0) {
        const contents = part.spare ?? variables.map((variable) => zeroBytes(variable));
        part.spare = undefined;
        await Promise.all(variables.map((variable, i) => variable.readBytes(contents[i])));
        for (const { saved } of losing) saved.set(part, { contents, earliest });
      }
      part.earliest = Math.max(earliest, end - reach);
    }
  }
}
