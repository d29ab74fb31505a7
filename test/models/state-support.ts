// Small networks with every kind of state, and their logits for a whole sequence from plain ops, with no state at all.
import {
  arange,
  conv1d,
  type Device,
  expertLinear,
  gatedDeltaRule,
  l2Normalize,
  rmsNorm,
  rope,
  selectiveScan,
  type Tensor,
  tensor,
  where,
} from "ggml-ts";
import {
  type Chunk,
  type LanguageModel,
  type LanguageNetwork,
  type LayerCache,
  type LoadModelOptions,
  loadModel,
  registerArchitecture,
} from "ggml-ts/models";
import { expect, vi } from "vitest";
import { Dice } from "../support/dice.js";
import { edited, largestDifference } from "./support.js";

export const CONTEXT = 1100;
/** At least that of the tokenizer which the networks borrow. */
export const VOCABULARY = 512;
const WIDTH = 16;

export const LAYERS = {
  full: { heads: 1, headSize: 32 },
  narrow: { heads: 1, headSize: 32, window: 5 },
  wide: { heads: 2, headSize: 64, window: 70 },
  convolution: { convolution: { channels: WIDTH, size: 3 } },
  delta: { convolution: { channels: 48, size: 4 }, recurrent: [2, 8, 8] },
  mamba: { recurrent: [2, 8, 4] },
  experts: {},
} satisfies Record<string, LayerCache>;

const weights = new Map<string, Tensor>();

function weight(name: string, ...shape: number[]): Tensor {
  const dice = new Dice(weights.size + 1);
  const scale = 2 / Math.sqrt(shape.at(-1) as number);
  const data = Array.from({ length: shape.reduce((a, b) => a * b) }, () => scale * (dice.next() - 0.5));
  if (!weights.has(name + shape)) weights.set(name + shape, tensor({ data, shape }));
  return weights.get(name + shape) as Tensor;
}

export function toyNetwork(cache: readonly LayerCache[], recomputesPast?: number): LanguageNetwork {
  function mix(chunk: Chunk, layer: number, x: Tensor): Tensor {
    const { sharesWith, convolution, recurrent } = cache[layer];
    const project = (name: string, ...shape: number[]): Tensor =>
      x
        .linear(
          weight(
            name + layer,
            shape.reduce((a, b) => a * b),
            WIDTH,
          ),
        )
        .reshape([-1, ...shape]);
    const { heads, headSize = 0 } = cache[sharesWith ?? layer];
    if (heads) {
      const speed = recomputesPast ? where(chunk.sequenceLength.gt(recomputesPast), 0.25, 1) : 1;
      const turn = (y: Tensor): Tensor => rope(y.mul(3), chunk.positions.mul(speed).unsqueeze(-1));
      const [keys, values] =
        sharesWith === undefined ? [turn(project("k", heads, headSize)), project("v", heads, headSize)] : [];
      return chunk.attend(layer, turn(project("q", 2, headSize)), keys, values);
    }
    if (convolution) {
      const { channels, size } = convolution;
      const y = chunk.convolve(layer, project("in", channels), weight(`conv${layer}`, channels, size).mul(3)).silu();
      if (!recurrent) return chunk.needed(layer, y);
      const [queries, keys, values] = y.reshape([-1, 6, 8]).split(2, 1);
      const [decay, beta] = [project("decay", 2, 1).add(5).sigmoid(), project("beta", 2).sigmoid()];
      const inputs = { queries, keys: l2Normalize(keys), values, decay, beta };
      return chunk.needed(layer, chunk.recur(layer, gatedDeltaRule, inputs)).flatten(1);
    }
    if (recurrent) {
      const [b, c] = [project("b", 1, 4), project("c", 1, 4)];
      const inputs = { x: project("x", 2, 8), dt: project("dt", 2).sigmoid(), a: tensor([[-0.02], [-0.5]]), b, c };
      return chunk.needed(layer, chunk.recur(layer, selectiveScan, inputs).flatten(1).tanh());
    }
    // The mixture is continuous, so that rounding which changes the choice of experts hardly changes the result.
    const scores = project("router", 4).softmax(-1);
    const { indices } = scores.topk(3);
    const shares = scores.gather(1, indices).sub(scores.min(-1, { keepDims: true }));
    const chosen = expertLinear(x.unsqueeze(1), weight(`experts${layer}`, 4, WIDTH, WIDTH), indices);
    return chunk.needed(layer, chosen.mul(shares.unsqueeze(-1)).sum(1));
  }

  function logits(chunk: Chunk): Tensor {
    let x = weight("embedding", VOCABULARY, WIDTH).getRows(chunk.tokens).mul(4);
    for (const layer of cache.keys()) {
      const mixed = mix(chunk, layer, rmsNorm(x));
      x = chunk.needed(layer, x).add(mixed.linear(weight(`out${layer}`, WIDTH, mixed.shape[1])));
    }
    return rmsNorm(x).linear(weight("output", VOCABULARY, WIDTH));
  }
  return { vocabularySize: VOCABULARY, contextLength: CONTEXT, cache, recomputesPast, logits };
}

let registered = 0;

export function loadToy(device: Device, network: LanguageNetwork, options?: LoadModelOptions): Promise<LanguageModel> {
  const name = `toy${registered++}`;
  registerArchitecture(name, { language: async () => network });
  return loadModel(device, edited("qwen3", { "config.json": { model_type: name } }), options);
}

function plainChunk(cache: readonly LayerCache[], tokens: Tensor, sequenceLength: Tensor): Chunk {
  const positions = arange(tokens.shape[0]);
  const distance = positions.unsqueeze(1).sub(positions);
  const keyValues: (Tensor | undefined)[][] = [];
  return {
    tokens,
    positions,
    sequenceLength,
    attend(layer, queries, ...given) {
      const owner = cache[layer].sharesWith ?? layer;
      keyValues[layer] = [given[0], given[1]];
      const [q, k, v] = [queries, ...keyValues[owner]].map((x) => (x as Tensor).transpose(0, 1));
      const isHidden = distance.lt(0).logicalOr(distance.ge(cache[owner].window ?? CONTEXT));
      const scores = where(isHidden, -Infinity, q.matmul(k.transpose(1, 2)).div(Math.sqrt(q.shape[2])));
      return scores.softmax(-1).matmul(v).transpose(0, 1).flatten(1);
    },
    convolve(_, x, taps) {
      const [channels, size] = taps.shape;
      const y = conv1d(x.transpose().unsqueeze(0), taps.unsqueeze(1), { groups: channels, padding: size - 1 });
      return y.squeeze(0).transpose().slice(0, 0, x.shape[0]);
    },
    recur(_, recurrence, inputs) {
      const batched = Object.entries<Tensor>(inputs as never).map(([name, x]) => [
        name,
        name === "a" ? x : x.unsqueeze(0),
      ]);
      return recurrence(Object.fromEntries(batched)).output.squeeze(0);
    },
    needed: (_, x) => x,
  };
}

/** Gives the logits of a sequence's tokens from `from` on. Padding, which no token sees, keeps the plans few. */
export function plainLogits(device: Device, network: LanguageNetwork) {
  const program = device.compile(({ tokens, length }) =>
    network.logits(plainChunk(network.cache as LayerCache[], tokens, length.reshape([]))),
  );
  return async (sequence: readonly number[], from = sequence.length - 1): Promise<Float32Array> => {
    const tokens = new Int32Array(sequence.length > 100 ? CONTEXT : 100);
    tokens.set(sequence);
    const { data } = await program.run({ tokens, length: Int32Array.of(sequence.length) });
    return (data as Float32Array).subarray(from * VOCABULARY, sequence.length * VOCABULARY);
  };
}

export const randomTokens = (dice: Dice, count: number): number[] => dice.integers([count], 0, VOCABULARY - 1).data;

interface WalkOptions {
  readonly seed: number;
  readonly steps: number;
  /** The most tokens that the session holds. */
  readonly longest: number;
}

/** Feeds, truncates, aborts and fails at random, and compares every result with the plain ops'. */
export async function randomWalk(model: LanguageModel, oracle: Device, { seed, steps, longest }: WalkOptions) {
  const [dice, expectedOf] = [new Dice(seed), plainLogits(oracle, model.loaded.network)];
  await using session = model.createSession();
  const held: number[] = [];
  const log: string[] = [];
  const outcomes: Promise<string>[] = [];

  /** Breaks off after the device has finished one of the runs, or while it is under way. */
  async function interrupt(tokens: number[]): Promise<void> {
    const controller = new AbortController();
    const [manner, { runtime }] = [dice.pick(["abort", "abort at once", "fail"]), model.loaded.device];
    log.push(`${manner} ${tokens.length}`);
    const enqueue = runtime.enqueue.bind(runtime);
    let skipped = tokens.length > 600 ? 1 : 0;
    const spy = vi.spyOn(runtime, "enqueue").mockImplementation(async (...args) => {
      const result = await enqueue(...args);
      if (skipped-- > 0) return result;
      if (manner === "fail") throw new Error("lost");
      controller.abort();
      return result;
    });
    const feeding = session.feed(tokens, { signal: controller.signal }).then(() => "appended", String);
    outcomes.push(feeding);
    if (manner === "abort at once") controller.abort();
    else await feeding;
    spy.mockRestore();
  }

  for (let step = 0; step < steps; step++) {
    const count = (): number =>
      Math.min(longest - held.length, dice.pick([1, 1, 2, dice.int(3, 40), dice.int(1, longest), longest - 80]));
    if (held.length > longest - 2 || dice.oneIn(3)) {
      held.length = dice.pick([
        0,
        dice.int(0, held.length),
        ...[1, 3, 30].map((back) => Math.max(0, held.length - back)),
      ]);
      held.length = Math.min(held.length, longest - 1);
      log.push(`truncate ${held.length}`);
      session.truncate(held.length);
    }
    if (dice.oneIn(4)) await interrupt(randomTokens(dice, Math.max(1, count())));
    const [tokens, logits] = [randomTokens(dice, Math.max(1, count())), dice.pick(["last", "last", "all"])];
    log.push(`feed ${tokens.length} ${logits}`);
    const actual = await session.feed(tokens, { logits });
    held.push(...tokens);
    expect(session.tokens).toEqual(held);
    const expected = await expectedOf(held, held.length - (logits === "all" ? tokens.length : 1));
    expect(largestDifference(actual, expected), log.join(", ")).toBeLessThan(1e-4);
  }
  for (const outcome of await Promise.all(outcomes)) expect(outcome).toMatch(/lost|abort/);
}
