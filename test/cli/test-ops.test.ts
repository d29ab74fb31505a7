import * as api from "ggml-ts";
import { expect, test } from "vitest";
import type { OpCase } from "../../src/testing/case.js";
import { ALL_CASES } from "../../src/testing/cases/all.js";
import { MODES } from "../../src/testing/modes.js";
import { CREATING, MARKING, opsApartFrom, RANDOM } from "../support/public-ops.js";
import { command } from "./support.js";

test("every op has a case", () => {
  const withCases = ALL_CASES.map(({ op }) => op);
  expect(opsApartFrom(CREATING, RANDOM, MARKING, withCases)).toEqual([]);
});

test("every case passes, one a line", async () => {
  const { stdout, status } = await command(["test-ops", "-b", "auto"]);
  const count = ALL_CASES.filter((opCase) => !opCase.isPerf).length;
  expect(
    stdout
      .split("\n")
      .filter((line) => !line.endsWith(": OK"))
      .slice(1),
  ).toEqual([`${count} passed, 0 failed`, ""]);
  expect(status).toBe(0);
});

test("a backend that is wrong fails", async () => {
  await using device = await api.openDevice();
  await using reference = await api.openDevice({ backend: "reference" });
  const [add] = ALL_CASES.filter((opCase) => opCase.op === "add");
  const biased: OpCase = { ...add, build: (a, b) => a.add(b).add((a as api.Variable).device === device ? 1e-3 : 0) };
  expect(await MODES.test(biased, { device, reference, seed: 0 })).toEqual({
    passed: false,
    text: expect.stringMatching(/^FAIL: NMSE/),
  });
});

test("support tells kernels from the reference, and takes ggml's names", async () => {
  const { stdout } = await command(["test-ops", "support", "-b", "wasm", "-o", "SOFT_MAX,argsort"]);
  expect(stdout).toContain("  softmax(f32[3,5,19], -1): kernels\n");
  expect(stdout).toContain("  argsort(f32[3,5,19], -1): kernels\n");
  const fallback = await command(["test-ops", "support", "-b", "reference", "-o", "argsort"]);
  expect(fallback.stdout).toContain("  argsort(f32[3,5,19], -1): reference\n");
});

test("perf gives a rate", async () => {
  expect((await command(["test-ops", "perf", "-b", "auto", "-o", "relu"])).stdout).toMatch(
    /relu\(f32\[512,4096\]\): \d+ runs, .* GB\/s/,
  );
});

test.each([
  [["-o", "nothing"], 'no case for an op "nothing"'],
  [["-b", "gpu"], 'no backend "gpu"'],
  [["fast"], "Allowed choices"],
])("refuses %j", async (args, message) => {
  expect(await command(["test-ops", ...args])).toMatchObject({ status: 1, stderr: expect.stringContaining(message) });
});
