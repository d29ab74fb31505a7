import fc from "fast-check";
import { openDevice } from "ggml-ts";
import { type GenerateOptions, loadModel } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { StopStrings } from "../../src/models/generation.js";
import { createSampler } from "../../src/models/sampler.js";
import { EXPECTED, saying } from "./chat-support.js";
import { collect, failure, fixture } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());
const model = await loadModel(device, fixture("llama-3"), { type: "f32" });

describe("the repetition penalty", () => {
  const { prompt, runs, logits, seen, after } = EXPECTED.penalties;

  test("changes logits as transformers does, before the hook sees them", () => {
    let given: number[] = [];
    const processLogits = (values: Float32Array): void => {
      given = [...values];
    };
    createSampler({ repetitionPenalty: 1.3, processLogits })(Float32Array.from(logits), seen);
    expect(given).toEqual(after);
  });

  test.each<{ penalty: number; tokens: number[] }>(runs)("of $penalty gives transformers' tokens", async (run) => {
    const generation = model.generate(prompt, { temperature: 0, maxTokens: 40, repetitionPenalty: run.penalty });
    expect((await collect(generation)).tokens).toEqual(run.tokens);
  });
});

describe("the hook on the logits", () => {
  test("gets all the tokens so far, and can forbid any", async () => {
    const pasts: (readonly number[])[] = [];
    const processLogits = (logits: Float32Array, tokens: readonly number[]): Float32Array => {
      pasts.push(tokens);
      return logits.map((logit, token) => (token === 50 + tokens.length ? logit : Number.NEGATIVE_INFINITY));
    };
    expect((await collect(model.generate([7], { processLogits, maxTokens: 3 }))).tokens).toEqual([51, 52, 53]);
    expect(pasts).toEqual([[7], [7, 51], [7, 51, 52]]);
  });

  test.each([
    [(logits: Float32Array) => logits.fill(Number.NEGATIVE_INFINITY), /at least one token/],
    [(logits: Float32Array) => logits.fill(Number.NaN, 5, 6), /no logit NaN/],
    [(logits: Float32Array) => logits.subarray(1), /Float32Array of 320/],
    [async () => {}, /synchronous/],
  ])("is named when it goes wrong, case %#", async (hook, message) => {
    const generation = model.generate("a", { processLogits: hook as never });
    await expect(collect(generation)).rejects.toEqual(failure("ARGUMENT", message));
  });
});

describe("stop strings", () => {
  test("cut a text at the same place however it is split, and hold back nothing else", () => {
    const text = (minLength: number): fc.Arbitrary<string> =>
      fc.string({ unit: fc.constantFrom("a", "b", "🦙"), minLength, maxLength: 4 });
    const property = fc.property(fc.array(text(0)), fc.array(text(1), { maxLength: 3 }), (pieces, strings) => {
      const whole = pieces.join("");
      const matches = strings.map((each) => [whole.indexOf(each), whole.indexOf(each) + each.length]);
      const [first] = matches.filter(([start]) => start >= 0).sort((a, b) => a[1] - b[1] || a[0] - b[0]);
      const stops = new StopStrings(strings);
      let shown = "";
      const isStopped = pieces.some((piece) => {
        const passed = stops.push(piece);
        shown += passed.text;
        expect(["", ...strings].some((each) => each.startsWith(stops.end()))).toBe(true);
        return passed.isStopped;
      });
      expect([shown + stops.end(), isStopped]).toEqual([whole.slice(0, first?.[0]), first !== undefined]);
    });
    fc.assert(property, { seed: 1, numRuns: 500 });
  });

  test.each<[string, GenerateOptions, string, string]>([
    ["the cat sat", { stop: "t s" }, "the ca", "stop"],
    ["the cat sat", { stop: ["sat", "cab", "he "] }, "t", "stop"],
    ["a 🦙 b", { stop: "🦙" }, "a ", "stop"],
    ["the cat</s>", { stop: "cats" }, "the cat", "end"],
    ["the cat<pad>s", { stop: ["<pad>", "cats"] }, "the cat", "stop"],
    ["xyz", { stop: "xyz", maxTokens: 2 }, "xy", "length"],
    ["xyz", { stop: "yz", maxTokens: 3 }, "x", "stop"],
    ["xyz</s>", { stop: "qx" }, "xyz", "end"],
  ])("turn %j with %j into %j", async (said, options, text, reason) => {
    const generation = model.generate("q", { ...options, ...saying(model, said) });
    expect([(await collect(generation)).text, generation.summary.reason]).toEqual([text, reason]);
  });
});

test.each([
  [{ stop: ["a", ""] }, /none empty/],
  [{ stop: 2 }, /stop must be a string/],
  [{ repetitionPenalty: 0 }, /more than 0/],
  [{ processLogits: {} }, /must be a function/],
])("refuses %j at the call", (options, message) => {
  expect(() => model.generate("a", options as never)).toThrow(failure("ARGUMENT", message));
});
