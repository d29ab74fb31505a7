import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { collect, edited, expectedIn, failure, fixture, largestDifference } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

describe.each(["llama-tied", "gpt2"])("a session of %s", async (name) => {
  const model = await loadModel(device, fixture(name), { type: "f32" });
  const { tokens } = await expectedIn(fixture(name));
  const oneByOne: Float32Array[] = [];
  const single = model.createSession();
  for (const token of tokens) oneByOne.push(await single.feed([token]));

  test.each([[2], [9], [17], [31, 3, 40], [113, 37], [150]])(
    "chunks of %i... equal single tokens",
    async (...counts) => {
      const session = model.createSession();
      let done = 0;
      for (const count of counts) {
        const logits = await session.feed(tokens.slice(done, done + count));
        done += count;
        expect(largestDifference(logits, oneByOne[done - 1])).toBeLessThan(1e-4);
      }
      expect(session.tokens).toEqual(tokens.slice(0, done));
    },
  );

  test.each([1, 3, 20, 37])("fills a context of %i to its last position, and no further", async (contextLength) => {
    const session = model.createSession({ contextLength });
    const logits = await session.feed(tokens.slice(0, contextLength));
    expect(largestDifference(logits, oneByOne[contextLength - 1])).toBeLessThan(1e-4);
    await expect(session.feed([1])).rejects.toEqual(failure("ARGUMENT", /do not fit in the context/));
  });

  test("is not disturbed by another that runs at the same time", async () => {
    const prompts = [tokens.slice(0, 70), tokens.slice(70, 75), tokens.slice(80, 100)];
    const generate = (prompt: number[]): Promise<unknown> =>
      collect(model.generate(prompt, { seed: 1, maxTokens: 20 }));
    const alone = [await generate(prompts[0]), await generate(prompts[1]), await generate(prompts[2])];
    expect(await Promise.all(prompts.map(generate))).toEqual(alone);
  });

  test("goes on from where it was after an abort or a truncation", async () => {
    const session = model.createSession();
    await session.feed(tokens.slice(0, 10));
    const controller = new AbortController();
    const aborted = session.feed(tokens.slice(50, 140), { signal: controller.signal });
    controller.abort();
    await expect(aborted).rejects.toMatchObject({ code: "ABORTED" });
    expect(largestDifference(await session.feed([tokens[10]]), oneByOne[10])).toBeLessThan(1e-4);
    session.truncate(4);
    expect(largestDifference(await session.feed([tokens[4]]), oneByOne[4])).toBeLessThan(1e-4);
  });
});

describe("generating", async () => {
  const model = await loadModel(device, fixture("gpt2"));
  const { prompt, greedy, tokens } = await expectedIn(fixture("gpt2"));
  const promptTokens = model.tokenizer.encode(prompt).length;

  test("ends with a reason and counts, and frees its session", async () => {
    const { variableBytes } = device.stats;
    const generation = model.generate(prompt, { temperature: 0, maxTokens: 5 });
    expect(() => generation.summary).toThrow(failure("USAGE", /until it ends/));
    await collect(generation);
    expect(generation.summary).toMatchObject({
      reason: "length",
      promptTokens,
      generatedTokens: 5,
      prefill: { tokens: promptTokens },
      decode: { tokens: 4 },
    });
    expect(device.stats.variableBytes).toBe(variableBytes);
    expect((await collect(model.generate(prompt, { maxTokens: 0 }))).tokens).toEqual([]);
  });

  test.each(["config.json", "generation_config.json"])("stops at an end token that %s names", async (file) => {
    const end = greedy.find((token) => token !== greedy[0]) as number;
    const ending = await loadModel(device, edited("gpt2", { [file]: { eos_token_id: [319, end] } }));
    const generation = ending.generate(prompt, { temperature: 0 });
    const untilEnd = greedy.slice(0, greedy.indexOf(end));
    expect(await collect(generation)).toEqual({ tokens: [...untilEnd, end], text: model.tokenizer.decode(untilEnd) });
    expect(generation.summary.reason).toBe("end");
  });

  test("stops when the context is full", async () => {
    const generation = model.createSession({ contextLength: promptTokens + 3 }).generate(prompt, { temperature: 0 });
    expect((await collect(generation)).tokens).toEqual(greedy.slice(0, 3));
    expect(generation.summary.reason).toBe("context");
  });

  test("can be left or aborted", async () => {
    const { variableBytes } = device.stats;
    const left = model.generate(prompt, { temperature: 0 });
    for await (const _ of left) break;
    const controller = new AbortController();
    const aborted = model.generate(prompt, { temperature: 0, signal: controller.signal });
    const read = async (): Promise<void> => {
      for await (const _ of aborted) controller.abort();
    };
    await expect(read()).rejects.toMatchObject({ code: "ABORTED" });
    for (const { summary } of [left, aborted])
      expect(summary).toMatchObject({ reason: "interrupted", generatedTokens: 1 });
    expect(device.stats.variableBytes).toBe(variableBytes);
  });

  test("computes only what a session does not hold already", async () => {
    const session = model.createSession();
    const options = { seed: 3, maxTokens: 8 };
    await collect(session.generate(tokens.slice(0, 40), options));
    const next = [...tokens.slice(0, 30), ...tokens.slice(100, 106)];
    const generation = session.generate(next, options);
    expect(await collect(generation)).toEqual(await collect(model.generate(next, options)));
    expect(generation.summary.prefill.tokens).toBe(6);
  });

  test("takes an empty prompt for the start token", async () => {
    const options = { seed: 2, maxTokens: 4 };
    expect(await collect(model.generate("", options))).toEqual(await collect(model.generate([0], options)));
  });

  test("refuses bad input, and says why", async () => {
    expect(() => model.generate(new Int32Array(161))).toThrow(failure("ARGUMENT", /161 tokens.*holds 160/));
    expect(() => model.generate([1, 320])).toThrow(failure("INDEX", /320, at index 1.*vocabulary of 320/));
    expect(() => model.generate("a", { topP: 2 })).toThrow(failure("ARGUMENT", /topP.*from 0 to 1, not 2/));
    expect(() => model.generate("a", { temp: 0 } as never)).toThrow(failure("ARGUMENT", /no option "temp"/));
    expect(() => model.createSession({ contextLength: 161 })).toThrow(failure("ARGUMENT", /1 to 160, not 161/));
    const session = model.createSession();
    await expect(session.feed("text" as never)).rejects.toEqual(failure("ARGUMENT", /token ids/));
    const first = session.feed([1]);
    await expect(session.feed([2])).rejects.toEqual(failure("USAGE", /busy/));
    await first;
    expect(session.tokens).toEqual([1]);
  });
});

test("disposing of a model frees its weights and sessions", async () => {
  const { variableBytes } = device.stats;
  const model = await loadModel(device, fixture("llama-tied"));
  const session = model.createSession();
  await Promise.all([model.dispose(), model.dispose()]);
  expect(device.stats.variableBytes).toBe(variableBytes);
  await expect(session.feed([1])).rejects.toMatchObject({ code: "DISPOSED" });
  expect(() => model.createSession()).toThrow(failure("DISPOSED", /model/));
});

// A context of 1,042 is a multiple of the dynamic axis's bound, so that session pads its chunks instead.
test("a prompt of several chunks gives what padded chunks give, on one plan", async () => {
  await using model = await loadModel(device, edited("qwen3", { "config.json": { max_position_embeddings: 2048 } }), {
    type: "f32",
  });
  const tokens = Array.from({ length: 1030 }, (_, i) => (i * i) % model.vocabularySize);
  const feed = async (contextLength: number) => {
    const { plans } = device.stats;
    const logits = await model.createSession({ contextLength }).feed(tokens);
    return { logits, plans: device.stats.plans - plans };
  };
  const [dynamic, padded] = [await feed(1040), await feed(1042)];
  expect(largestDifference(dynamic.logits, padded.logits)).toBeLessThan(1e-4);
  expect([dynamic.plans, padded.plans]).toEqual([1, 2]);
});
