import { openDevice, type Tensor } from "ggml-ts";
import { type Chunk, type LanguageModel, type LayerCache, perplexity } from "ggml-ts/models";
import { afterAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { batchOf, lossOf } from "../../src/models/lora/training.js";
import { Dice } from "../support/dice.js";
import { describeEachDevice } from "../support/each-device.js";
import {
  CONTEXT,
  LAYERS,
  loadToy,
  plainLogits,
  randomTokens,
  randomWalk,
  toyNetwork,
  VOCABULARY,
} from "./state-support.js";
import { backendsUsed, collect, explainChunk, failure, largestDifference } from "./support.js";

const { full, narrow, wide, convolution, delta, mamba, experts } = LAYERS;
const WINDOWS = [narrow, wide, { sharesWith: 0 }];
const EVERY_KIND = [delta, full, narrow, experts, { sharesWith: 1 }, convolution, mamba];

const cpu = await openDevice();
afterAll(() => cpu.dispose());

/** The mean negative log-probability of the tokens after `from`, given the logits from there on. */
function meanLoss(logits: Float32Array, tokens: readonly number[], from: number): number {
  const losses = tokens.slice(from + 1).map((token, i) => {
    const row = logits.subarray(i * VOCABULARY, (i + 1) * VOCABULARY);
    return Math.log(row.reduce((sum, logit) => sum + Math.exp(logit), 0)) - row[token];
  });
  return losses.reduce((a, b) => a + b) / losses.length;
}

await describeEachDevice((device) => {
  const { backend, threads } = device.info;
  const seed = 10 * threads + backend.length;

  const networks: [string, LayerCache[], number?][] = [
    ["every kind of state", EVERY_KIND],
    ["windows, with a last layer that shares", WINDOWS],
    ["a last layer that convolves, and a length that changes RoPE", [narrow, convolution], 40],
  ];
  // Each size of chunk costs a GPU seconds of compiling.
  test.each(backend === "webgpu" ? networks.slice(0, 1) : networks)(
    "random feeds, truncations and aborts match plain ops, with %s",
    async (_, cache, recomputesPast) => {
      await using model = await loadToy(device, toyNetwork(cache, recomputesPast));
      await randomWalk(model, cpu, { seed: seed + cache.length, steps: 12, longest: 90 });
      if (threads > 1) await randomWalk(model, cpu, { seed, steps: 10, longest: CONTEXT });
    },
  );

  test("a ring goes round, and back to before it did", async () => {
    const network = toyNetwork([narrow]);
    await using model = await loadToy(device, network);
    const [session, expectedOf] = [model.createSession(), plainLogits(cpu, network)];
    const tokens = randomTokens(new Dice(seed), 760);
    await session.feed(tokens.slice(0, 120));
    const logits = await session.feed(tokens.slice(120), { logits: "all" });
    expect(largestDifference(logits, await expectedOf(tokens, 120))).toBeLessThan(1e-4);
    session.truncate(120);
    expect(largestDifference(await session.feed([7]), await expectedOf(session.tokens))).toBeLessThan(1e-4);
  });

  test.each([
    ["f16", 0.01],
    ["q8_0", 0.1],
  ] as const)("a ring of %s is near f32, and is restored exactly", async (cacheType, tolerance) => {
    const network = toyNetwork([narrow]);
    await using model = await loadToy(device, network);
    const [session, dice] = [model.createSession({ cacheType }), new Dice(seed)];
    await session.feed(randomTokens(dice, 8));
    const first = await session.feed([3]);
    const last = await session.feed(randomTokens(dice, 640));
    expect(largestDifference(last, await plainLogits(cpu, network)(session.tokens))).toBeLessThan(tolerance);
    session.truncate(8);
    expect(await session.feed([3])).toEqual(first);
  });

  test("perplexity and training start each sequence from nothing", async () => {
    const network = toyNetwork(EVERY_KIND, 17);
    await using model = await loadToy(device, network);
    const [tokens, expectedOf] = [randomTokens(new Dice(seed), 36), plainLogits(cpu, network)];
    const lossOver = async (part: number[], from: number) => meanLoss(await expectedOf(part, from), part, from);
    const losses = [await lossOver(tokens.slice(0, 18), 9), await lossOver(tokens.slice(18), 9)];
    const estimate = await perplexity(model, tokens, { contextLength: 18 });
    expect(Math.log(estimate.perplexity)).toBeCloseTo((losses[0] + losses[1]) / 2, 4);

    await using objective = device.compile((inputs: Parameters<typeof lossOf>[2]) => lossOf(model, new Map(), inputs));
    for (const part of [tokens.slice(0, 17), tokens.slice(0, 18)]) {
      const batch = batchOf({ tokens: part, lossMask: part.map(() => true) }, 1 / (part.length - 1), 64);
      expect((await objective.run(batch)).item()).toBeCloseTo(await lossOver(part, 0), 4);
    }
  });
});

await describeEachDevice(
  (device) => {
    test("one plan serves every length, decoding makes no kernel, and a recurrence is one step", async () => {
      await using model = await loadToy(device, toyNetwork(EVERY_KIND));
      const [session, dice, { plans }] = [model.createSession(), new Dice(1), device.stats];
      for (const count of [530, 2, 3, 37, 1]) await session.feed(randomTokens(dice, count));
      const { kernels } = device.stats;
      for (const token of randomTokens(dice, 10)) await session.feed([token]);
      expect(device.stats).toMatchObject({ plans: plans + 1, kernels });
      expect(await backendsUsed(model, [1, 32])).toEqual([device.info.backend]);
      const { steps } = await explainChunk(model, session, 1);
      expect(steps.filter(({ shape }) => String(shape) === "1,2,8,8")).toHaveLength(1);
    });
  },
  ({ backend }) => backend === "native" || backend === "wasm",
);

test.each([{ fusion: false }, { memoryReuse: false }, { nanCheck: true }])(
  "the state is right with %j",
  async (debug) => {
    await using device = await openDevice({ debug });
    await randomWalk(await loadToy(device, toyNetwork(EVERY_KIND)), cpu, { seed: 5, steps: 5, longest: 90 });
  },
);

test("a recurrent network keeps a dynamic axis for every token's logits, with a large vocabulary", async () => {
  const [small, copies] = [toyNetwork([mamba]), 400];
  const logits = (chunk: Chunk): Tensor => small.logits(chunk).repeat([1, copies]);
  await using model = await loadToy(cpu, { ...small, logits, vocabularySize: copies * VOCABULARY });
  const [tokens, fixedSizeRuns] = [randomTokens(new Dice(6), 71), vi.spyOn(model.forward, "run")];
  const all = await model.createSession().feed(tokens, { logits: "all" });
  expect(largestDifference(all.subarray(-VOCABULARY), await plainLogits(cpu, small)(tokens))).toBeLessThan(1e-4);
  expect(fixedSizeRuns).not.toHaveBeenCalled();
});

test("a ring gives the bits of a full cache", async () => {
  await using model = await loadToy(cpu, toyNetwork([narrow]));
  const tokens = randomTokens(new Dice(7), 700);
  const network = toyNetwork([full]);
  const logits = (chunk: Chunk): Tensor =>
    network.logits({ ...chunk, attend: (layer, q, k, v) => chunk.attend(layer, q, k, v, { window: narrow.window }) });
  await using unbounded = await loadToy(cpu, { ...network, logits });
  const [ring, whole] = [model, unbounded].map((each) => each.createSession());
  expect(ring.cache[0].keys?.shape[1]).toBeLessThan(tokens.length);
  for (const part of [tokens.slice(0, 578), [1], tokens.slice(578)])
    expect(await ring.feed(part)).toEqual(await whole.feed(part));
});

test("a window's memory does not grow with the context", async () => {
  await using model = await loadToy(cpu, { ...toyNetwork(WINDOWS), contextLength: 100_000 });
  const { variableBytes } = cpu.stats;
  model.createSession({ contextLength: 100_000 });
  expect(cpu.stats.variableBytes - variableBytes).toBe(2 * 4 * (576 * 32 + 640 * 2 * 64));
});

describe("going back", () => {
  /** Gives the tokens that have been computed since it was last called. */
  function countTokens({ forward }: LanguageModel): () => number {
    const spy = vi.spyOn(forward, "runResized");
    onTestFinished(() => spy.mockRestore());
    return () => spy.mock.calls.splice(0).reduce((sum, [, { size }]) => sum + size, 0);
  }

  test("replays from the end of the latest feed of several tokens, and then from where it went back to", async () => {
    await using model = await loadToy(cpu, toyNetwork([delta, full]));
    const [session, dice, computed] = [model.createSession(), new Dice(2), countTokens(model)];
    for (const count of [200, 4, 4, 4, 4, 4, 1, 1, 1]) await session.feed(randomTokens(dice, count));
    computed();
    for (const [length, replayed] of [
      [222, 2],
      [222, 0],
      [220, 0],
      [203, 3],
      [200, 0],
      [150, 150],
    ]) {
      session.truncate(length);
      await session.feed([1]);
      expect(computed(), `to ${length}`).toBe(replayed + 1);
    }
  });

  test("costs nothing within a ring, or to a snapshot of it", async () => {
    await using model = await loadToy(cpu, toyNetwork(WINDOWS));
    const [session, dice, computed] = [model.createSession(), new Dice(3), countTokens(model)];
    for (const count of [100, 950]) await session.feed(randomTokens(dice, count));
    computed();
    for (const [length, replayed] of [
      [550, 0],
      [110, 10],
    ]) {
      session.truncate(length);
      await session.feed([1]);
      expect(computed(), `to ${length}`).toBe(replayed + 1);
    }
  });

  test("a prompt that changes the end of the last one replays only a few tokens", async () => {
    await using model = await loadToy(cpu, toyNetwork(EVERY_KIND));
    const [session, dice, computed] = [model.createSession(), new Dice(4), countTokens(model)];
    const options = { temperature: 0, maxTokens: 5 };
    let prompt = randomTokens(dice, 100);
    await collect(session.generate(prompt, options));
    for (let turn = 0; turn < 6; turn++) {
      prompt = [...prompt.slice(0, -3), ...randomTokens(dice, 20)];
      computed();
      const { tokens } = await collect(session.generate(prompt, options));
      expect(computed()).toBe(5 + 20 + tokens.length - 1);
      expect(tokens).toEqual((await collect(model.generate(prompt, options))).tokens);
    }
  });

  test("a chat whose template rewrites the last turn does not replay the earlier ones", async () => {
    await using model = await loadToy(cpu, toyNetwork([delta, full]));
    const template = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<x>{% endif %}";
    const [chat, computed] = [model.createChat({ template, system: "the cat sat. ".repeat(40) }), countTokens(model)];
    await collect(chat.send("one", { maxTokens: 3 }));
    expect(computed()).toBeGreaterThan(120);
    await collect(chat.send("two", { maxTokens: 3 }));
    expect(computed()).toBeLessThan(40);
  });

  test("a sequence is computed anew only when it crosses recomputesPast", async () => {
    await using model = await loadToy(cpu, toyNetwork([full], 50));
    const [session, dice, computed] = [model.createSession(), new Dice(5), countTokens(model)];
    for (const [length, count, expected] of [
      [0, 49, 49],
      [49, 1, 1],
      [50, 1, 51],
      [51, 9, 9],
      [45, 6, 6],
      [45, 5, 50],
    ]) {
      session.truncate(length);
      await session.feed(randomTokens(dice, count));
      expect(computed(), `${count} after ${length}`).toBe(expected);
    }
  });
});

test.each<[unknown, RegExp]>([
  [undefined, /a network's cache must be/],
  [[{ heads: 1 }], /cache\[0\].headSize must be a whole number/],
  [[{ ...full, window: 0 }], /cache\[0\].window must be/],
  [[{ ...full, slidingWindow: 4 }], /no option "slidingWindow"/],
  [[{ sharesWith: 1 }, full], /cache\[0\].sharesWith must name an earlier layer/],
  [[mamba, { sharesWith: 0 }], /cache\[1\].sharesWith must name an earlier layer that has a KV cache/],
  [[{ convolution: { channels: 4 } }], /convolution.size must be/],
  [[{ recurrent: [2, -1] }], /recurrent must be a shape/],
])("the cache %j is refused", async (cache, message) => {
  await expect(loadToy(cpu, toyNetwork(cache as never))).rejects.toEqual(failure("ARGUMENT", message));
});

test.each<[string, (chunk: Chunk, x: Tensor) => unknown, RegExp]>([
  ["ARGUMENT", (chunk, x) => chunk.attend(0, x, x, x, { window: 6 }), /window must be a whole number from 1 to 5/],
  ["ARGUMENT", (chunk, x) => chunk.attend(0, x, undefined, undefined), /the keys must be a Tensor/],
  ["ARGUMENT", (chunk, x) => chunk.attend(1, x, undefined, undefined), /that must attend first/],
  ["ARGUMENT", (chunk, x) => [0, 1].map((layer) => chunk.attend(layer, x, x, x)), /give it no keys or values/],
  ["ARGUMENT", (chunk, x) => chunk.attend(2, x, x, x), /must give layer 2 heads/],
  ["ARGUMENT", (chunk, x) => chunk.convolve(0, x, x), /must give layer 0 a convolution/],
  ["SHAPE", (chunk, x) => chunk.convolve(2, x, x), /x must be \[tokens, 16\]/],
  ["ARGUMENT", (chunk) => chunk.recur(2, () => undefined as never, {}), /must give layer 2 a recurrent state/],
])("a chunk refuses misuse %#", async (code, misuse, message) => {
  const logits = (chunk: Chunk) =>
    misuse(chunk, chunk.tokens.to("f32").reshape([-1, 1, 1]).repeat([1, 1, 32])) as Tensor;
  await using model = await loadToy(cpu, { ...toyNetwork([narrow, { sharesWith: 0 }, convolution]), logits });
  await expect(model.createSession().feed([1, 2])).rejects.toEqual(failure(code, message));
});
