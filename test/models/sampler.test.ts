import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { createSampler } from "../../src/models/sampler.js";
import { failure, fixture } from "./support.js";

type SamplingOptions = Parameters<typeof createSampler>[0];

const oracle: { logits: number[]; cases: { options: SamplingOptions; probabilities: number[] }[] } = JSON.parse(
  readFileSync(fixture("sampling.json"), "utf8"),
);
const UNFILTERED = { temperature: 1, topK: 0, topP: 1, minP: 0 };

function draw(options: SamplingOptions, count: number, logits = oracle.logits): number[] {
  const [sample, values] = [createSampler(options), Float32Array.from(logits)];
  return Array.from({ length: count }, () => sample(values));
}

test.each(oracle.cases)("draws from transformers' distribution with $options", ({ options, probabilities }) => {
  const draws = draw({ ...options, seed: 7 }, 20_000);
  for (const [token, p] of probabilities.entries()) {
    const count = draws.filter((drawn) => drawn === token).length;
    expect(Math.abs(count - p * draws.length)).toBeLessThanOrEqual(4.5 * Math.sqrt(draws.length * p * (1 - p)));
  }
});

test("a seed fixes the tokens, and all of its bits count", () => {
  const [first, again, other, high] = [1, 1, 2, 2 ** 40 + 1].map((seed) => draw({ ...UNFILTERED, seed }, 50));
  expect(again).toEqual(first);
  expect(other).not.toEqual(first);
  expect(high).not.toEqual(first);
});

test.each([{ temperature: 0 }, { temperature: 1e-30 }, { topK: 1 }, { topP: 0 }, { minP: 1 }])(
  "%j is greedy",
  (each) => {
    const best = oracle.logits.indexOf(Math.max(...oracle.logits));
    expect(new Set(draw({ ...UNFILTERED, ...each }, 50))).toEqual(new Set([best]));
  },
);

test("never takes a masked token, and refuses logits that are not numbers", () => {
  const masked = [-Infinity, 0, -Infinity, 0];
  expect(new Set(draw({ ...UNFILTERED, topK: 3, seed: 1 }, 100, masked))).toEqual(new Set([1, 3]));
  expect(() => draw({}, 1, [1, Number.NaN, 2])).toThrow(failure("NOT_FINITE", /token 1 the logit NaN/));
});
