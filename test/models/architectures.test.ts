import { loadModel } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { backendsUsed, collect, expectedIn, fixture, largestDifference, logitsFor, TINY_MODELS } from "./support.js";

await describeEachDevice((device) => {
  describe.each(TINY_MODELS)("%s", async (name) => {
    const expected = await expectedIn(fixture(name));

    test("gives transformers' logits and greedy text in f32", async () => {
      const model = await loadModel(device, fixture(name), { type: "f32" });
      expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
      const { tokens, text } = await collect(model.generate(expected.prompt, { temperature: 0, maxTokens: 16 }));
      expect(tokens).toEqual(expected.greedy);
      expect(expected.prompt + text).toBe(expected.text);
    });
  });

  if (device.info.backend === "reference") return;

  describe.each(["llama-tied", "gpt2"])("%s", async (name) => {
    const expected = await expectedIn(fixture(name));
    const norm = (values: ArrayLike<number>): number => Math.hypot(...Array.from(values));

    // Each bound is some eight times the type's own relative rounding error; unrelated logits would be off by 1.4.
    test.each([
      ["f16", 0.004],
      ["bf16", 0.03],
      ["q8_0", 0.06],
      ["q4_0", 0.6],
    ] as const)("stays near them in %s, wholly on this backend", async (type, bound) => {
      const model = await loadModel(device, fixture(name), { type });
      const errors = (await logitsFor(model, expected)).map((value, i) => value - expected.logits[i]);
      expect(norm(errors) / norm(expected.logits)).toBeLessThan(bound);
      expect(await backendsUsed(model, [1, 32])).toEqual([device.info.backend]);
    });
  });

  test.each(TINY_MODELS)(
    "%s makes no plan for a new length or session, and no kernel for a new token",
    async (name) => {
      const model = await loadModel(device, fixture(name));
      await collect(model.generate([5, 6, 7], { temperature: 0, maxTokens: 2 }));
      const { plans } = device.stats;
      const session = model.createSession();
      for (const length of [5, 2, 41]) await session.feed(new Array(length).fill(9));
      const { kernels } = device.stats;
      for (let token = 0; token < 100; token++) await session.feed([token]);
      expect(device.stats).toMatchObject({ plans, kernels });
      expect(await backendsUsed(model, [1, 8])).toEqual([device.info.backend]);
    },
  );
});
