import { readFileSync } from "node:fs";
import { type Chunk, type LanguageModel, loadModel, registerArchitecture } from "ggml-ts/models";
import { expect, test } from "vitest";
import { qwen3 } from "../../src/models/architectures/qwen.js";
import { batchOf, lossOf } from "../../src/models/lora/training.js";
import { describeEachDevice } from "../support/each-device.js";
import { edited, failure, fixture, largestDifference } from "./support.js";

/** From transformers' Qwen3 with a sliding window of 4. */
const { tokens, firstLogits, loss } = JSON.parse(readFileSync(fixture("generation.json"), "utf8")).windowed;
let variants = 0;

await describeEachDevice((device) => {
  /** Qwen3, with further arguments to each call of `attend`. */
  function attendingWith(...more: unknown[]): Promise<LanguageModel> {
    const name = `variant${variants++}`;
    registerArchitecture(name, {
      async language(checkpoint) {
        const network = await qwen3(checkpoint);
        const logits = (chunk: Chunk) =>
          network.logits({
            ...chunk,
            attend: (...given) => Reflect.apply(chunk.attend, chunk, [...given.slice(0, 4), ...more]),
          });
        return { ...network, logits };
      },
    });
    return loadModel(device, edited("qwen3", { "config.json": { model_type: name } }), { type: "f32" });
  }

  async function firstLogitsOf(model: LanguageModel, step: number): Promise<number[]> {
    await using session = model.createSession();
    const result: number[] = [];
    for (let at = 0; at < tokens.length; at += step) {
      const logits = await session.feed(tokens.slice(at, at + step), { logits: "all" });
      result.push(...logits.filter((_, i) => i % model.vocabularySize === 0));
    }
    return result;
  }

  test("a window gives transformers' logits however the tokens are fed, and its loss in training", async () => {
    await using model = await attendingWith({ window: 4 });
    const { plans } = device.stats;
    for (const step of [1, 7, 45])
      expect(largestDifference(await firstLogitsOf(model, step), firstLogits)).toBeLessThan(1e-4);
    if (["native", "wasm"].includes(device.info.backend)) expect(device.stats.plans - plans).toBeLessThanOrEqual(1);
    const batch = batchOf({ tokens, lossMask: tokens.map(() => true) }, 1 / (tokens.length - 1), 64);
    await using objective = device.compile((inputs: Parameters<typeof lossOf>[2]) => lossOf(model, new Map(), inputs));
    expect((await objective.run(batch)).item()).toBeCloseTo(loss, 4);
  });

  test("scale and softcap reach the attention", async () => {
    const logitsWith = async (options: object) => firstLogitsOf(await attendingWith(options), 45);
    const usual = await logitsWith({});
    expect(largestDifference(await logitsWith({ scale: 16 ** -0.5, window: null }), usual)).toBeLessThan(1e-5);
    // Either makes every score nearly 0, so that each token takes the mean of the values.
    const uniform = await logitsWith({ scale: 1e-7 });
    expect(largestDifference(await logitsWith({ softcap: 1e-6 }), uniform)).toBeLessThan(1e-4);
    expect(largestDifference(uniform, usual)).toBeGreaterThan(0.01);
  });

  test.each([
    [[{ causal: false }], /no option "causal"/],
    [[{ window: 0 }], /window must be a whole number/],
    [[4], /options go in an object/],
    [[{}, { window: 4 }], /attend: was given an argument too many, \{"window":4\}/],
  ])("attend refuses %j", async (more, message) => {
    await expect(firstLogitsOf(await attendingWith(...more), 45)).rejects.toEqual(failure("ARGUMENT", message));
  });
});
