/**
 * The backward pass of the linear recurrences, for one block of rows at a time.
 *
 * It needs every token's state, latest first. A forward sweep saves the state at the start of each chunk of tokens.
 * Then, from the last chunk to the first, it recomputes the chunk's states and walks back through them. The states are
 * one stack in scratch memory, since a chunk's may overwrite the checkpoints of the later chunks.
 *
 * Each token takes two passes over G, the state's gradient. The first sums along rows, for the gradients of what the
 * token wrote. The second sums along columns, and moves G to before the token.
 */
import type { Floats } from "../language/emitter.js";
import type { Call } from "../task.js";
import {
  decaysOf,
  emitForward,
  hasSpareRegisters,
  recalls,
  UPDATE_STREAMS,
  unrollOf,
  writtenStream,
} from "./forward.js";
import { type Block, type Blocks, blocksCall, type Columns, type RecurrenceConfig, type StreamName } from "./loops.js";

/** A chunk's states stay in L2. */
export const CHUNK_TOKENS = 16;

/** Sums over all of a head's rows, to which each block adds. */
const KEY_GRADIENTS: readonly StreamName[] = ["dQueries", "dKeys", "dDecay", "dA", "dB"];

/** The streams that only the walk back uses. They start after the last token. */
export const REVERSE_STREAMS: readonly StreamName[] = [
  ...KEY_GRADIENTS,
  "queries",
  "dOutput",
  "dValues",
  "dBeta",
  "dSteps",
];

export function backwardCall(config: RecurrenceConfig, blocks: Blocks, tokens: number, isFirstBlock: boolean): Call {
  const checkpoints = Math.ceil(tokens / CHUNK_TOKENS) - 1;
  const values = { checkpoints, lastChunk: tokens - checkpoints * CHUNK_TOKENS, clears: Number(isFirstBlock) };
  return blocksCall("recurrence backward", config, blocks, values, (block, value) => {
    const { k } = block;
    initialize(block);
    k.repeat(value("checkpoints"), () => {
      emitForward(block, { writesOutput: false, writesState: true }, CHUNK_TOKENS);
      block.advance(["next"], 1);
    });
    const length = value("lastChunk");
    k.repeat(k.word.add(value("checkpoints"), 1), () => {
      emitForward(block, { writesOutput: false, writesState: true, records: true }, length);
      k.repeat(length, () => {
        block.advance([...UPDATE_STREAMS, ...REVERSE_STREAMS, "previous", "next", "recalled", "written"], -1);
        block.prefetch(REVERSE_STREAMS, -1);
        k.when([value("clears"), "ne", 0], () => clearKeyGradients(block));
        sumAlongRows(block);
        sumAlongColumns(block);
      });
      block.advance(UPDATE_STREAMS, -CHUNK_TOKENS);
      block.advance(["previous", "next"], -1);
      k.set(length, CHUNK_TOKENS);
    });
  });
}

function initialize(block: Block): void {
  block.eachTile(["state", "previous", "dFinal", "dState", "dRates"], (tile) =>
    tile.eachVector(1, (columns) => {
      for (const row of tile.rows) {
        columns.store("previous", columns.load("state", row), row);
        columns.store("dState", columns.load("dFinal", row), row);
        if (block.config.form === "selective") columns.store("dRates", block.k.f32.of(0), row);
      }
    }),
  );
}

function clearKeyGradients(block: Block): void {
  const zero = block.k.f32.of(0);
  const clear = (columns: Columns): void => {
    for (const name of block.present(KEY_GRADIENTS)) columns.store(name, zero);
  };
  block.eachTile(KEY_GRADIENTS, (tile) => tile.eachVector(2, clear), 1);
}

/** Adds the output's gradient to G, and gives those of the queries, the values, `beta` and what was recalled. */
function sumAlongRows(block: Block): void {
  const { k, config } = block;
  const { f32 } = k;
  const { form } = config;
  const read = form === "rwkv6" ? "previous" : "next";
  const streams: StreamName[] = ["dState", read, "queries", "keys", "b", "dQueries", "dOutput", "dValues", "dRecalled"];
  if (form === "delta") streams.push("values", "recalled", "dBeta");

  block.eachTile(streams, (tile) => {
    const dOutput = tile.broadcasts("dOutput", form !== "rwkv7" || hasSpareRegisters(k));
    const dWritten = tile.accumulators();
    const dRecalled = form === "rwkv7" ? tile.accumulators() : [];
    tile.eachVector(unrollOf(config), (columns) => {
      if (columns.index > 0) k.schedulingBarrier([...dWritten, ...dRecalled]);
      const query = form === "rwkv6" ? undefined : columns.load("queries");
      const key = columns.load("keys");
      const b = form === "rwkv7" ? columns.load("b") : undefined;
      let dQuery = columns.load("dQueries");
      for (const row of tile.rows) {
        const dOut = dOutput(row);
        dQuery = f32.mulAdd(dOut, columns.load(read, row), dQuery);
        let g = columns.load("dState", row);
        if (query) {
          g = f32.mulAdd(dOut, query, g);
          columns.store("dState", g, row);
        }
        k.set(dWritten[row], f32.mulAdd(g, key, dWritten[row]));
        if (b) k.set(dRecalled[row], f32.mulAdd(g, b, dRecalled[row]));
      }
      columns.store("dQueries", dQuery);
    });
    if (form === "rwkv7") tile.store("dRecalled", tile.sums(dRecalled));
    const sums = tile.sums(dWritten);
    const dValues = form === "delta" ? f32.mul(sums, tile.broadcast("beta")) : sums;
    tile.store("dValues", dValues);
    if (form !== "delta") return;
    tile.store("dRecalled", f32.mul(dValues, -1));
    tile.store("dBeta", f32.mul(sums, f32.sub(tile.load("values"), tile.load("recalled"))));
  });
}

/** Gives the gradients of the keys, the decay, `a` and `b`, and replaces G with that of the previous state. */
function sumAlongColumns(block: Block): void {
  const { k, config } = block;
  const { f32 } = k;
  const { form } = config;
  const streams: StreamName[] = ["dState", "previous", "decay", "dKeys", "dDecay", writtenStream(config), "dRecalled"];
  if (form === "delta") streams.push("keys");
  if (form === "rwkv6") streams.push("queries", "dOutput");
  if (form === "rwkv7") streams.push("a", "dA", "dB", "recalled");
  if (form === "selective") streams.push("steps", "rates", "dSteps", "dRates");

  block.eachTile(streams, (tile) => {
    const isRoomy = hasSpareRegisters(k);
    const written = tile.broadcasts(writtenStream(config), isRoomy || (form !== "rwkv7" && form !== "selective"));
    const recalled = form === "rwkv7" ? tile.broadcasts("recalled", isRoomy) : undefined;
    // The token read the previous state along a vector, the probe. This is the gradient of what it read.
    const dRead =
      recalls(config) || form === "rwkv6" ? tile.broadcasts(form === "rwkv6" ? "dOutput" : "dRecalled") : undefined;
    const decaysAt = decaysOf(block, tile);
    const dSteps = form === "selective" ? tile.accumulators() : [];

    tile.eachVector(2, (columns) => {
      if (columns.index > 0) k.schedulingBarrier(dSteps);
      const decays = decaysAt(columns);
      const probe = dRead && columns.load(form === "delta" ? "keys" : form === "rwkv6" ? "queries" : "a");
      const totals = new Map<StreamName, Floats>();
      const accumulate = (name: StreamName, x: Floats, y: Floats): void => {
        totals.set(name, f32.mulAdd(x, y, totals.get(name) ?? columns.load(name)));
      };
      let dDecayedKey: Floats | undefined;
      for (const row of tile.rows) {
        let g = columns.load("dState", row);
        const previous = columns.load("previous", row);
        accumulate("dKeys", g, written(row));
        if (recalled) accumulate("dB", g, recalled(row));
        if (probe && form === "rwkv7") accumulate("dA", previous, dRead(row));
        if (probe && form === "delta") {
          // The delta rule reads after the decay.
          g = f32.mulAdd(probe, dRead(row), g);
          dDecayedKey = dDecayedKey ? f32.mulAdd(previous, dRead(row), dDecayedKey) : f32.mul(previous, dRead(row));
        }
        if (form !== "selective") accumulate("dDecay", g, previous);
        g = f32.mul(g, decays[row]);
        if (probe && form !== "delta") g = f32.mulAdd(probe, dRead(row), g);
        columns.store("dState", g, row);
        if (form !== "selective") continue;
        const dLog = f32.mul(g, previous);
        columns.store("dRates", f32.mulAdd(dLog, tile.broadcast("steps", row), columns.load("dRates", row)), row);
        k.set(dSteps[row], f32.mulAdd(dLog, columns.load("rates", row), dSteps[row]));
      }
      if (dDecayedKey) accumulate("dKeys", dDecayedKey, decays[0]);
      for (const [name, total] of totals) columns.store(name, total);
    });
    if (form === "selective") tile.store("dSteps", tile.sums(dSteps));
  });
}
