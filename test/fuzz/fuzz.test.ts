import { fileURLToPath } from "node:url";
import * as ggml from "ggml-ts";
import { expect, onTestFinished, test } from "vitest";
import { DTYPES } from "../../src/dtypes/layout.js";
import { Layers } from "../../src/train/layers.js";
import { engines } from "../support/kernels.js";
import { bundled } from "./bundle.mjs";
import { Campaign, SEEDS_PER_PROCESS } from "./campaign.js";
import { type Case, describeCase } from "./case.js";
import { checkWithin } from "./compare.js";
import { drawCase } from "./draw.js";
import { expectedOf } from "./expected.js";
import { times } from "./moves/operands.js";
import { shrink } from "./shrink.js";

const NOT_DRAWN = {
  "not an op":
    "Tensor Variable Weights GgmlError openDevice setWorkerUrl compare checkGradients toDot toString constructor",
  "only a property": "node leaf storage dtype shape rank size name",
  "makes a variable, which the fuzzer fills with any key itself": "randomState",
  "builds no graph of its own": "parameter sequential",
  "done between runs": "read readBytes write dispose",
};

test("every public op, layer and dtype is drawn", () => {
  const methods = [ggml.Tensor, ggml.Variable].flatMap(({ prototype }) => Object.getOwnPropertyNames(prototype));
  const excused = Object.values(NOT_DRAWN).join(" ").split(" ");
  const ops = [...Object.keys(ggml), ...methods].filter((name) => !excused.includes(name));
  const makers = Object.getOwnPropertyNames(Layers.prototype).filter((name) => !excused.includes(name));
  const missing = new Set([...ops.map((name) => `${name}(`), ...makers.map((name) => `nn.${name}(`), ...DTYPES]);
  for (let seed = 0; seed < 2_000 && missing.size > 0; seed++)
    for (const [word] of describeCase(drawCase(seed)).matchAll(/(\bnn\.)?\w+\(?/g)) missing.delete(word);
  expect([...missing]).toEqual([]);
});

test("random cases give what the reference bounds, on each backend", { timeout: 600_000 }, async () => {
  const campaign = new Campaign(await bundled("checker"), ["reference", ...engines.map(({ name }) => name)]);
  onTestFinished(() => campaign.stop());
  // The last few run with relaxed SIMD.
  for (const seed of times(48, (i) => SEEDS_PER_PROCESS - 40 + i)) expect(await campaign.check(seed)).toBeUndefined();

  const { tallies } = campaign;
  expect(Object.keys(tallies)).toContain("wasm, relaxed");
  for (const [name, { exact, tight, loose, unknown }] of Object.entries(tallies))
    expect((exact + tight) / (exact + tight + loose + unknown), name).toBeGreaterThan(0.8);
  const total = (key) => Object.values(tallies).reduce((sum, tally) => sum + tally[key], 0);
  expect(total("splitSteps")).toBeGreaterThan(0);
  expect(total("epilogues")).toBeGreaterThan(0);
  expect(total("sharedCases")).toBeGreaterThan(0);
});

const example: Case = {
  seed: 7,
  leaves: [
    { name: "x0", kind: "input", dtype: "f32", shape: [3, 64], fill: "codes", seed: 1 },
    { name: "x1", kind: "frozen", dtype: "q4_0", shape: [5, 64], fill: "quarters", seed: 2 },
  ],
  programs: [
    {
      statements: ["x0.linear(x1)", "t0.mul(0.125)", "t1.softmax()", "t2.neg()"].map((code, i) => ({
        name: `t${i}`,
        code,
        result: { dtype: "f32", shape: [3, 5] },
      })),
      outputs: ["t0", "t3"],
    },
  ],
  actions: [{ run: 0 }, { run: 0 }],
};

test.each(["t0", "t3"])("one element of %s that is off by 0.01 is out of bounds", (name) => {
  const bounds = expectedOf(example)[0].outputs.get(name);
  const check = (data) => checkWithin(name, { dtype: "f32", data }, bounds);
  check(bounds.high);
  for (const wrong of [bounds.low[7] + 0.01, bounds.high[7] - 0.01, Number.NaN])
    expect(() => check(bounds.low.with(7, wrong))).toThrow(`${name}[7] is ${wrong}`);
});

test("a case shrinks to the statement that fails", async () => {
  const smallest = await shrink(example, async (candidate) => describeCase(candidate).includes("softmax"));
  expect(describeCase(smallest).split("\n")).toEqual([
    "t1: input f32 [3,5], quarters",
    "program 0:",
    "  const t2 = t1.softmax(); // f32 [3,5]",
    "  return { t2 };",
    "run 0",
  ]);
});

test("a crash names its seed and its backend", async () => {
  const campaign = new Campaign(fileURLToPath(new URL("dying-checker.mjs", import.meta.url)), ["wasm"]);
  const report = await campaign.check(7, { ...example, actions: [], programs: [] });
  expect(report).toMatch(/^seed 7, wasm: the process died with /);
});
