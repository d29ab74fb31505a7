import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, ggufBytes, mergeAdapter, openGguf, openSafetensors, tensorsOf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { command } from "../cli/support.js";
import { expectedIn, failure, fixture, largestDifference, logitsFor, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

const adapterFor = (name: string): string => fixture(`../lora/${name}/adapter.gguf`);
const newPath = (): string => join(temporaryFolder(), "model.gguf");

async function converted(name: string, type: "f32" | "q8_0" = "f32"): Promise<string> {
  const path = newPath();
  await convertToGguf(fixture(name), path, { type });
  return path;
}

test.each(["llama-3", "qwen3", "gpt2"])("%s, merged, gives PEFT's logits", async (name) => {
  const [expected, path] = [await expectedIn(fixture(`../lora/${name}`)), newPath()];
  await mergeAdapter(await converted(name), adapterFor(name), path);
  await using model = await loadModel(device, path);
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
});

test.each(["llama-3", "gpt2"])("an adapter of %s's embedding and output merges, and parts tied ones", async (name) => {
  const { tokens, first, stride } = JSON.parse(readFileSync(fixture("../model-files/cases.json"), "utf8"));
  const results = await openSafetensors(readFileSync(fixture("../model-files/expected.safetensors")));
  const path = newPath();
  await mergeAdapter(await converted(name), fixture(`../model-files/${name}-ends.gguf`), path);
  await using model = await loadModel(device, path);
  const logits = await model.createSession().feed(tokens.slice(0, first), { logits: "all" });
  const sample = logits.subarray(0, model.vocabularySize).filter((_, i) => i % stride === 0);
  const expected = (await results.read(`${name}-ends`)).data as Float32Array;
  expect(largestDifference(sample, expected.subarray(0, sample.length))).toBeLessThan(1e-4);
});

test("a folder is converted on the way, and gives the file that converting first does", async () => {
  const [direct, half, twice] = [newPath(), newPath(), newPath()];
  await mergeAdapter(fixture("qwen3"), adapterFor("qwen3"), direct, { loraScale: 0 });
  await convertToGguf(fixture("qwen3"), half);
  await mergeAdapter(half, adapterFor("qwen3"), twice, { loraScale: 0 });
  expect([direct, twice].map((path) => readFileSync(path).equals(readFileSync(half)))).toEqual([true, true]);
});

test("quantised matrices that change become f16, and the others keep their bytes", async () => {
  const [base, path] = [await converted("qwen3", "q8_0"), newPath()];
  const { status, stdout } = await command(["merge-adapter", base, adapterFor("qwen3"), path]);
  expect([status, stdout]).toEqual([0, expect.stringMatching(/^wrote /)]);
  const [before, after, adapter] = await Promise.all(
    [base, path, adapterFor("qwen3")].map((each) => openGguf(readFileSync(each))),
  );
  const isAdapted = (name: string) => adapter.tensors.some((factor) => factor.name === `${name}.lora_a`);
  expect(after.tensors.map(({ name, dtype }) => [name, dtype])).toEqual(
    before.tensors.map(({ name, dtype }) => [name, isAdapted(name) ? "f16" : dtype]),
  );
  expect((await after.read("token_embd.weight")).data).toEqual((await before.read("token_embd.weight")).data);
});

test("each expert of a stack gets its own factors", async () => {
  const name = "blk.0.ffn_up_exps.weight";
  const of = (shape: number[], ...values: number[]) => ({ data: Float32Array.from(values), shape });
  const model = await ggufBytes({
    metadata: { "general.architecture": "any" },
    tensors: tensorsOf({ [name]: of([2, 2, 2], 1, 2, 3, 4, 5, 6, 7, 8) }),
  });
  const adapter = await ggufBytes({
    metadata: { "general.architecture": "any", "general.type": "adapter", "adapter.type": "lora" },
    tensors: tensorsOf({
      [`${name}.lora_a`]: of([2, 1, 2], 1, 2, 3, 4),
      [`${name}.lora_b`]: of([2, 2, 1], 10, 0, 1, -1),
    }),
  });
  const path = newPath();
  await mergeAdapter(model, adapter, path, { loraScale: 2 });
  expect([...(await (await openGguf(readFileSync(path))).read(name)).data]).toEqual([21, 42, 3, 4, 11, 14, 1, 0]);
});

test("another model's adapter, a model given as one, and an input as the output are refused", async () => {
  const [base, path] = [await converted("qwen3"), newPath()];
  await expect(mergeAdapter(base, adapterFor("gpt2"), path)).rejects.toEqual(failure("FORMAT", /for a "gpt2" model/));
  await expect(mergeAdapter(adapterFor("qwen3"), base, path)).rejects.toEqual(failure("FORMAT", /is not one/));
  await expect(mergeAdapter(base, adapterFor("qwen3"), base)).rejects.toThrow(/the model and the output must/);
  expect(existsSync(path)).toBe(false);
});
