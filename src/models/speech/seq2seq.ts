// Runs an encoder-decoder speech network. Encoding a window fills the cross-attention cache, and the decoder then takes
// tokens against that and its KV cache. A model has one set of caches, which concurrent calls take in turns, so its
// memory does not grow with their number.
import { throwIfAborted } from "../../base/errors.js";
import {
  arange,
  attention,
  type Device,
  GgmlError,
  type Program,
  stack,
  type Tensor,
  type Variable,
} from "../../index.js";
import type { LoadedNetwork } from "../load.js";
import { cacheTypeFor, staysOnCpu } from "../weights/load.js";
import { type AudioWindow, logMel, type MelSettings } from "./mel.js";
import type { SpeechSeq2SeqNetwork } from "./network.js";

/** For each layer, keys and values of shape `[heads, positions, headSize]`. */
type Cache = readonly (readonly Variable[])[];

interface WindowInputs extends AudioWindow<Tensor, Tensor> {
  readonly peak: Tensor;
}

interface ChunkInputs {
  readonly tokens: Tensor;
  /** How many tokens come before these. */
  readonly past: Tensor;
  /** The token whose logits are wanted. */
  readonly row: Tensor;
}

export type AttentionHead = readonly [layer: number, head: number];

/** Chunks are padded to these sizes, each of which is planned once. */
const CHUNK_SIZES = [1, 4, 16, 64];
const MAX_CHUNK = CHUNK_SIZES[CHUNK_SIZES.length - 1];

export class Seq2Seq {
  /** Gives the peak of a window's spectrogram. */
  readonly measure: Program<WindowInputs, Tensor>;
  /** Gives the same, and fills the cross-attention cache. */
  readonly encoder: Program<WindowInputs, Tensor>;
  readonly decoder: Program<ChunkInputs, Tensor>;
  /** Gives the alignment heads' queries, `[heads, tokens, headSize]`. */
  readonly #queries: Program<ChunkInputs, Tensor>;
  readonly #weights: Program<{ queries: Tensor; keys: Variable; head: Tensor }, Tensor>;
  readonly #logSumExp: Program<{ logits: Tensor }, Tensor>;
  readonly #network: SpeechSeq2SeqNetwork;
  readonly #alignmentHeads: readonly AttentionHead[];
  readonly #variables: Variable[] = [];
  readonly #self: Cache;
  readonly #cross: Cache;
  /** Resolves once every turn that has been asked for is over. */
  #turns: Promise<unknown> = Promise.resolve();
  #isDisposed = false;

  constructor(loaded: LoadedNetwork<SpeechSeq2SeqNetwork>, mel: MelSettings, alignmentHeads: readonly AttentionHead[]) {
    const { device, network } = loaded;
    this.#network = network;
    this.#alignmentHeads = alignmentHeads;
    try {
      // The last chunk's padding may reach past the context.
      this.#self = this.#allocate(loaded, network.contextLength + MAX_CHUNK);
      this.#cross = this.#allocate(loaded, network.cache.audioPositions);
    } catch (error) {
      for (const variable of this.#variables) void variable.dispose();
      throw error;
    }
    this.measure = device.compile((inputs: WindowInputs) => logMel(mel, inputs, inputs.peak).peak);
    this.encoder = device.compile((inputs: WindowInputs) => {
      const { features, peak } = logMel(mel, inputs, inputs.peak);
      const [encoded, positions] = [network.encode(features), arange(network.cache.audioPositions)];
      for (const [layer, cache] of this.#cross.entries())
        writeRows(cache, positions, network.crossKeysAndValues(layer, encoded));
      return peak;
    });
    this.decoder = device.compile((inputs: ChunkInputs) => this.#decode(inputs).logits);
    this.#queries = device.compile((inputs: ChunkInputs) => {
      const { queries } = this.#decode(inputs);
      return stack(alignmentHeads.map(([layer, head]) => queries[layer].select(1, head)));
    });
    this.#weights = compileAttentionWeights(device);
    this.#logSumExp = device.compile(({ logits }: { logits: Tensor }) => logits.logsumexp());
  }

  /** Gives `use` the caches to itself, after the calls that asked earlier. An abort ends the wait at once. */
  async takeTurn<T>(signal: AbortSignal | undefined, use: () => Promise<T>): Promise<T> {
    throwIfAborted(signal);
    const earlier = this.#turns;
    const turn = (async (): Promise<T> => {
      let onAbort = (): void => {};
      await new Promise<unknown>((resolve) => {
        onAbort = (): void => resolve(undefined);
        signal?.addEventListener("abort", onAbort);
        earlier.then(resolve);
      });
      signal?.removeEventListener("abort", onAbort);
      throwIfAborted(signal);
      return use();
    })();
    this.#turns = Promise.allSettled([earlier, turn]).then(() => {});
    return turn;
  }

  /** The larger of `peak` and the window's own. It uses no cache, and so needs no turn. */
  peakOf(window: AudioWindow, peak: number, signal: AbortSignal | undefined): Promise<number> {
    return this.#runOnWindow(this.measure, window, peak, signal);
  }

  /** Makes this the window that the decoder attends to, and returns what `peakOf` would. */
  encode(window: AudioWindow, peak: number, signal: AbortSignal | undefined): Promise<number> {
    return this.#runOnWindow(this.encoder, window, peak, signal);
  }

  /** Puts tokens after the first `past`, in place of any others, and returns the logits for the next. */
  async feed(tokens: readonly number[], past: number, signal: AbortSignal | undefined): Promise<Float32Array> {
    let logits: Float32Array = new Float32Array();
    for (const chunk of chunksOf(tokens, past)) {
      this.#checkOpen();
      logits = (await this.decoder.run(chunk, { signal })).data as Float32Array;
    }
    return logits;
  }

  /** In JavaScript, a vocabulary's exponentials would take half as long as the decoder does. */
  async logSumExp(logits: Float32Array, signal: AbortSignal | undefined): Promise<number> {
    this.#checkOpen();
    return ((await this.#logSumExp.run({ logits }, { signal })).data as Float32Array)[0];
  }

  /** Feeds tokens again, and yields each alignment head's cross-attention weights, `[tokens, audioPositions]`. */
  async *alignmentWeights(
    tokens: readonly number[],
    past: number,
    signal: AbortSignal | undefined,
  ): AsyncGenerator<Float32Array> {
    const { headSize, audioPositions } = this.#network.cache;
    const chunks: Float32Array[] = [];
    for (const chunk of chunksOf(tokens, past, MAX_CHUNK)) {
      this.#checkOpen();
      chunks.push((await this.#queries.run(chunk, { signal })).data as Float32Array);
    }
    const length = MAX_CHUNK * headSize;
    // One head at a time, since a large model's would take hundreds of megabytes together.
    for (const [index, [layer, head]] of this.#alignmentHeads.entries()) {
      const data = new Float32Array(chunks.length * length);
      for (const [i, chunk] of chunks.entries())
        data.set(chunk.subarray(index * length, (index + 1) * length), i * length);
      const queries = { data, shape: [chunks.length * MAX_CHUNK, headSize] };
      this.#checkOpen();
      const weights = await this.#weights.run(
        { queries, keys: this.#cross[layer][0], head: Int32Array.of(head) },
        { signal },
      );
      yield (weights.data as Float32Array).subarray(0, tokens.length * audioPositions);
    }
  }

  async dispose(): Promise<void> {
    this.#isDisposed = true;
    const programs = [this.measure, this.encoder, this.decoder, this.#queries, this.#weights, this.#logSumExp];
    await Promise.all([...programs, ...this.#variables].map((owned) => owned.dispose()));
  }

  #checkOpen(): void {
    if (this.#isDisposed) throw new GgmlError("DISPOSED", "the model has been disposed of");
  }

  #allocate({ device, network, weights, gpuLayers }: LoadedNetwork<SpeechSeq2SeqNetwork>, positions: number): Cache {
    const { layers, heads, headSize } = network.cache;
    const dtype = cacheTypeFor(weights);
    const allocate = (layer: number): Variable => {
      const onCpu = staysOnCpu(layer, layers, gpuLayers);
      this.#variables.push(device.variable({ shape: [heads, positions, headSize], dtype }, { onCpu }));
      return this.#variables[this.#variables.length - 1];
    };
    return Array.from({ length: layers }, (_, layer) => [allocate(layer), allocate(layer)]);
  }

  async #runOnWindow(
    program: Program<WindowInputs, Tensor>,
    { samples, frames }: AudioWindow,
    known: number,
    signal: AbortSignal | undefined,
  ): Promise<number> {
    this.#checkOpen();
    const [peak] = (await program.run({ samples, frames: Int32Array.of(frames), peak: known }, { signal }))
      .data as Float32Array;
    if (Number.isFinite(peak)) return peak;
    throw new GgmlError("NOT_FINITE", "the recording's spectrum overflows f32; scale its samples to between -1 and 1");
  }

  /** Also gives each layer's cross-attention queries. */
  #decode({ tokens, past, row }: ChunkInputs): { logits: Tensor; queries: Tensor[] } {
    const [size] = tokens.shape;
    const positions = arange(size).add(past);
    const queries: Tensor[] = [];
    const attendTo = ([keys, values]: readonly Variable[], q: Tensor, length?: Tensor): Tensor =>
      attention(q.transpose(0, 1), keys, values, { causal: length !== undefined, length })
        .transpose(0, 1)
        .flatten(1);
    const logits = this.#network.logits({
      tokens,
      positions: positions.minimum(this.#network.contextLength - 1),
      attend: (layer, q, keys, values) => {
        writeRows(this.#self[layer], positions, [keys, values]);
        return attendTo(this.#self[layer], q, past.add(size));
      },
      crossAttend: (layer, q) => {
        queries[layer] = q;
        return attendTo(this.#cross[layer], q);
      },
      needed: (x) => (size === 1 ? x : x.getRows(row)),
    });
    return { logits, queries };
  }
}

function writeRows(cache: readonly Variable[], positions: Tensor, keysAndValues: readonly Tensor[]): void {
  for (const [i, variable] of cache.entries()) variable.setRows(positions, keysAndValues[i].transpose(0, 1));
}

function compileAttentionWeights(device: Device): Program<{ queries: Tensor; keys: Variable; head: Tensor }, Tensor> {
  return device.compile(({ queries, keys, head }: { queries: Tensor; keys: Variable; head: Tensor }) => {
    const [, positions, headSize] = keys.shape;
    const ofHead = keys.flatten(1).getRows(head).reshape([positions, headSize]);
    return queries
      .mul(headSize ** -0.5)
      .linear(ofHead)
      .softmax();
  });
}

/** Padding follows the tokens, where the causal mask hides it, and later tokens overwrite what it leaves in the cache. */
function* chunksOf(
  all: readonly number[],
  past: number,
  minSize = 1,
): Generator<Record<keyof ChunkInputs, Int32Array>> {
  for (let offset = 0; offset < all.length; offset += MAX_CHUNK) {
    const part = all.slice(offset, offset + MAX_CHUNK);
    const tokens = new Int32Array(CHUNK_SIZES.find((size) => size >= Math.max(minSize, part.length)) as number);
    tokens.set(part);
    yield { tokens, past: Int32Array.of(past + offset), row: Int32Array.of(part.length - 1) };
  }
}
