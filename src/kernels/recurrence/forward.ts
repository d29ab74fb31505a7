/**
 * The forward pass of the linear recurrences. For each token, one pass over the block decays the state, adds an outer
 * product and reads the output. The delta rule and RWKV-7 first make another, which reads what the state recalls.
 */
import type { Emitter, Floats, WordLike } from "../language/emitter.js";
import { times } from "../loops.js";
import { bundleOf, interleaved, memberOf } from "../map/interleave.js";
import { exp } from "../math.js";
import type { Call } from "../task.js";
import type { Block, Blocks, Columns, RecurrenceConfig, StreamName, Tile } from "./loops.js";
import { blocksCall } from "./loops.js";

/** What the new state depends on, apart from the old. */
export const UPDATE_STREAMS: readonly StreamName[] = ["keys", "values", "decay", "beta", "a", "b", "steps"];

export interface ForwardMode {
  readonly writesOutput: boolean;
  readonly writesState: boolean;
  /** The state comes from memory, and is used once. */
  readonly streamsState?: boolean;
  /** Each token's state and what it recalled are kept, for the backward pass. */
  readonly records?: boolean;
}

const STATE_PREFETCH_DISTANCE = 4096;

export function forwardCall(config: RecurrenceConfig, mode: ForwardMode, blocks: Blocks, tokens: number): Call {
  const key = `recurrence output=${mode.writesOutput} state=${mode.writesState} streams=${mode.streamsState}`;
  return blocksCall(key, config, blocks, { tokens }, (block, value) => emitForward(block, mode, value("tokens")));
}

/** Takes the state from `previous` to `next`, and leaves the cursors after the last token. */
export function emitForward(block: Block, mode: ForwardMode, tokens: WordLike): void {
  const { k, config } = block;
  const streams: StreamName[] = mode.writesOutput ? [...UPDATE_STREAMS, "queries", "output"] : [...UPDATE_STREAMS];
  k.repeat(tokens, () => {
    if (!mode.streamsState) block.prefetch(streams, 1);
    if (recalls(config)) recall(block);
    update(block, mode);
    if (!mode.writesState) return;
    k.set(block.cursor("previous"), block.cursor("next"));
    block.advance(mode.records ? [...streams, "next", "recalled", "written"] : streams, 1);
  });
}

export const recalls = ({ form }: RecurrenceConfig): boolean => form === "delta" || form === "rwkv7";

/** The stream that is multiplied by the keys and added to the state. */
export const writtenStream = ({ form }: RecurrenceConfig): StreamName => (form === "delta" ? "written" : "values");

/** Whether there are registers for more than two numbers for each row of a tile. */
export const hasSpareRegisters = ({ target }: Emitter): boolean => target.vectorRegisters >= 24;

/** Vectors for each iteration along the keys. The exponential makes a long body by itself. */
export const unrollOf = ({ form }: RecurrenceConfig): number => (form === "selective" ? 2 : 4);

/** Sets up a tile's decays. The result gives each row's, for one vector of columns. */
export function decaysOf({ k, config }: Block, tile: Tile): (columns: Columns) => Floats[] {
  if (config.form === "selective") {
    return (columns) => {
      const logs = tile.rows.map((row) => k.f32.mul(tile.broadcast("steps", row), columns.load("rates", row)));
      // Each exponential in flight takes three registers.
      const width = hasSpareRegisters(k) ? logs.length : 2;
      return times(Math.ceil(logs.length / width), (i) => logs.slice(i * width, (i + 1) * width)).flatMap((group) => {
        const bundle = exp(interleaved(k), bundleOf(group) as Floats);
        return group.map((_, i) => memberOf(bundle, i));
      });
    };
  }
  const scalar = config.hasScalarDecay ? tile.broadcast("decay") : undefined;
  return (columns) => {
    const decay = scalar ?? columns.load("decay");
    return tile.rows.map(() => decay);
  };
}

/** RWKV-7 recalls `S a`. The delta rule recalls `(S * decay) k`, and writes `beta` times the values' excess over that. */
function recall(block: Block): void {
  const { k, config } = block;
  const { f32 } = k;
  const isDelta = config.form === "delta";
  const probes: StreamName[] = isDelta ? ["keys", "decay", "values", "written"] : ["a"];
  block.eachTile(["previous", "recalled", ...probes], (tile) => {
    // Even and odd vectors are summed apart, to hide the latency of a multiply-add.
    const halves = times(config.keySize > k.target.lanes ? 2 : 1, () => tile.accumulators());
    tile.eachVector(unrollOf(config), (columns) => {
      if (columns.index > 0) k.schedulingBarrier(halves.flat());
      let probe = columns.load(isDelta ? "keys" : "a");
      if (isDelta && !config.hasScalarDecay) probe = f32.mul(probe, columns.load("decay"));
      for (const [row, sum] of halves[columns.index % halves.length].entries()) {
        k.set(sum, f32.mulAdd(probe, columns.load("previous", row), sum));
      }
    });
    const sums = tile.sums(halves.reduce((even, odd) => even.map((sum, row) => f32.add(sum, odd[row]))));
    const recalled = isDelta && config.hasScalarDecay ? f32.mul(sums, tile.broadcast("decay")) : sums;
    tile.store("recalled", recalled);
    if (isDelta) tile.store("written", f32.mul(f32.sub(tile.load("values"), recalled), tile.broadcast("beta")));
  });
}

function update(block: Block, { writesOutput, writesState, streamsState }: ForwardMode): void {
  const { k, config } = block;
  const { f32 } = k;
  const { form } = config;
  const streams: StreamName[] = ["previous", "next", "keys", "decay", "steps", "rates", "b", writtenStream(config)];
  if (form === "rwkv7") streams.push("recalled");
  if (writesOutput) streams.push("queries", "output");

  block.eachTile(streams, (tile) => {
    const written = tile.broadcasts(writtenStream(config), form !== "selective");
    const recalled = form === "rwkv7" ? tile.broadcasts("recalled", hasSpareRegisters(k)) : undefined;
    const decaysAt = decaysOf(block, tile);
    const outputs = writesOutput ? tile.accumulators() : [];
    tile.eachVector(unrollOf(config), (columns) => {
      if (columns.index > 0) k.schedulingBarrier(outputs);
      const decays = decaysAt(columns);
      const key = columns.load("keys");
      const b = recalled && columns.load("b");
      const query = writesOutput ? columns.load("queries") : undefined;
      for (const row of tile.rows) {
        if (streamsState) columns.prefetch("previous", row, STATE_PREFETCH_DISTANCE);
        const previous = columns.load("previous", row);
        if (query && form === "rwkv6") k.set(outputs[row], f32.mulAdd(previous, query, outputs[row]));
        if (form === "rwkv6" && !writesState) continue;
        let next = f32.mul(decays[row], previous);
        next = f32.mulAdd(key, written(row), next);
        if (b) next = f32.mulAdd(b, recalled(row), next);
        if (writesState) columns.store("next", next, row);
        if (query && form !== "rwkv6") k.set(outputs[row], f32.mulAdd(next, query, outputs[row]));
      }
    });
    if (writesOutput) tile.store("output", tile.sums(outputs));
  });
}
