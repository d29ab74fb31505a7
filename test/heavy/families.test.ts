// Every text family against transformers, llama.cpp's converter and llama.cpp. See test/oracles/families/harness.py.
import { execFileSync, spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { type Device, openDevice } from "ggml-ts";
import { convertToGguf, openGguf, openSafetensors, quantizeGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import {
  expectTransformersLogits,
  FAMILIES,
  FAMILY_PATTERN,
  type Family,
  family,
  gapFrom,
  type Logits,
  promptOf,
} from "../models/families.js";
import { backendsUsed, failure, largestDifference, temporaryFolder } from "../models/support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath, llamaLibrary, pythonPath } from "../support/tools.js";

const oracle = (file: string): string => fileURLToPath(new URL(`../oracles/families/${file}`, import.meta.url));

const cached: Record<string, string> = JSON.parse(
  execFileSync(pythonPath(), [oracle("harness.py"), "cache", FAMILY_PATTERN], { encoding: "utf8", stdio: "pipe" }),
);

const devices = await Promise.all(
  ([undefined, "wasm", "reference"] as const).map((backend) => openDevice({ backend, threads: 2 })),
);
afterAll(() => Promise.all(devices.map((device) => device.dispose())));

async function allLogits(folder: string): Promise<Logits> {
  const file = await openSafetensors(readFileSync(join(folder, "expected.safetensors")));
  const read = async ({ name }: { name: string }) => [name, (await file.read(name)).data];
  return { stride: 1, ...Object.fromEntries(await Promise.all(file.tensors.map(read))) };
}

function inLlamaCpp(library: string, path: string, tokens: readonly number[]): Float32Array {
  const args = ["-S", oracle("llama_logits.py"), library, path, ...tokens.map(String)];
  const { status, stdout, stderr } = spawnSync(pythonPath(), args);
  expect(status, stderr.toString().slice(-1500)).toBe(0);
  return new Float32Array(new Uint8Array(stdout).buffer);
}

test("every case has a fixture", () => expect(Object.keys(cached).sort()).toEqual(FAMILIES));

describe.each(FAMILIES)("%s", async (name) => {
  const recorded: Family = family(name);
  const folder = join(cached[name], "model");
  const expected = await allLogits(cached[name]);
  const theirs = (version: string): string => join(cached[name], `${version}.gguf`);

  async function check(device: Device, source: string, length?: number): Promise<void> {
    const model = await loadModel(device, source, { type: "f32" });
    const { backend } = device.info;
    const effort = backend === "reference" ? { length: 50, isBrief: true } : { length };
    await expectTransformersLogits(model, recorded, { expected, ...effort });
    if (backend !== "reference") {
      // One plan serves chunks of every length.
      const { plans } = device.stats;
      for (const count of [3, 11, 40]) await model.createSession({ cacheType: "f32" }).feed(new Array(count).fill(9));
      expect(device.stats.plans).toBe(plans);
      expect(await backendsUsed(model, [1, 8])).toEqual([backend]);
    }
    await model.dispose();
  }

  async function ours(): Promise<string> {
    const path = join(temporaryFolder(), "ours.gguf");
    await convertToGguf(folder, path, { type: "f32" });
    return path;
  }

  test("has a fixture that is up to date", () => {
    const fresh: Family = JSON.parse(readFileSync(join(cached[name], "fixture.json"), "utf8"));
    const settings = (each: Family) => ({ ...each, logits: undefined, shortLogits: undefined });
    expect(settings(recorded)).toEqual(settings(fresh));
    expect(largestDifference(recorded.logits, fresh.logits)).toBeLessThan(1e-4);
  });

  for (const device of devices) {
    test(`matches transformers from its folder, on ${device.info.backend}`, () => check(device, folder));
  }

  for (const version of recorded.converters) {
    test(`matches transformers from the GGUF of converter ${version}`, () =>
      check(devices[0], theirs(version), recorded.converterKeepsWindow ? undefined : recorded.llamaCppLength));
  }

  if (recorded.refused) {
    const refusal = failure("UNSUPPORTED", new RegExp(recorded.refused));
    test(`is not converted, because of ${recorded.refused}`, () => expect(ours()).rejects.toEqual(refusal));
    return;
  }

  test("matches transformers from our GGUF", async () => check(devices[0], await ours()));

  // Logits do not show the order of Q's and K's rows in a layer without RoPE, but an adapter depends on it.
  for (const version of recorded.converters) {
    test(`has the matrices of converter ${version}, so that one adapter fits both files`, async () => {
      await using own = await openGguf(await ours());
      await using other = await openGguf(theirs(version));
      const names = new Set(other.tensors.filter(({ dtype }) => dtype === "f32").map((tensor) => tensor.name));
      const matrices = own.tensors.filter((tensor) => tensor.shape.length > 1 && names.has(tensor.name));
      expect(matrices.length).toBeGreaterThan(0);
      for (const { name: matrix } of matrices) {
        const [a, b] = await Promise.all([own, other].map(async (file) => (await file.read(matrix)).data));
        expect(largestDifference(a as Float32Array, b as Float32Array), matrix).toBeLessThan(1e-5);
      }
    });
  }

  // 1.0 takes minutes to build, so it joins in only where the benchmark has built it.
  for (const build of recorded.llamaCpp.filter((each) => each !== "1.0" || llamaLibrary(each))) {
    test(`gives transformers' logits in llama.cpp (${build}), from our GGUF`, async (context) => {
      if (build !== "1.0") needsLlamaCpp(context);
      const tokens = promptOf(recorded).slice(0, recorded.llamaCppLength);
      const logits = inLlamaCpp(llamaLibrary(build) as string, await ours(), tokens);
      expect(logits.length).toBe((expected.logits.length / recorded.length) * tokens.length);
      expect(gapFrom(expected.logits, 1, logits)).toBeLessThan(recorded.llamaCppTolerance);
    });
  }
});

// These have matrices that llama.cpp takes only in f32, and tensors whose leading axis of 1 its quantiser drops.
describe.each(FAMILIES.filter((name) => /^(qwen35|lfm2|granite4)-moe$/.test(name)))("%s, quantised", (name) => {
  test.for(["q8_0", "q4_k_m"] as const)("to %s, is what llama.cpp makes and runs", async (type, context) => {
    needsLlamaCpp(context);
    const [base, ours, theirs] = ["base", "ours", "theirs"].map((file) => join(temporaryFolder(), `${file}.gguf`));
    await convertToGguf(join(cached[name], "model"), base, { type: "f32" });
    await quantizeGguf(base, ours, type, { threads: 1 });
    execFileSync(llamaCppPath("llama-quantize"), [base, theirs, type, "1"], { stdio: "pipe" });
    const typesIn = async (path: string) => {
      await using file = await openGguf(path);
      return Object.fromEntries(file.tensors.map((tensor) => [tensor.name, tensor.dtype]));
    };
    expect(await typesIn(ours)).toEqual(await typesIn(theirs));

    // Rounding can change a token's experts, so the median counts.
    const { logits } = await allLogits(cached[name]);
    const errorOf = (result: Float32Array): number =>
      result.map((logit, i) => Math.abs(logit - logits[i])).sort()[result.length >> 1];
    const [tokens, library] = [promptOf(family(name)), llamaLibrary("conda-forge") as string];
    const bound = 1.25 * errorOf(inLlamaCpp(library, theirs, tokens));
    expect(errorOf(inLlamaCpp(library, ours, tokens))).toBeLessThan(bound);
    // That build multiplies a prompt with BLAS, in f32, so it too rounds only the weights.
    await using model = await loadModel(devices[0], theirs, { type: "f32" });
    expect(errorOf(await model.createSession().feed(tokens, { logits: "all" }))).toBeLessThan(bound);
  });
});
