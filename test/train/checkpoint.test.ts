import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import { openDevice, type Variable, Weights } from "ggml-ts";
import { ggufBytes, openGguf, writeGguf } from "ggml-ts/gguf";
import { adamW, loadCheckpoint, saveCheckpoint, sgd } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { failure, scratchFile } from "./fit-support.js";

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

async function filledWith(value: number) {
  const [w, b] = [device.variable({ shape: [2, 3] }), device.variable({ shape: [2], dtype: "f16" })];
  const parameters = { layers: [{ w, b }], tied: w };
  const state = { random: device.variable(new Int32Array(2)) };
  const optimizer = adamW(parameters);
  const all: Variable[] = [w, b, state.random, ...[...optimizer.state].map(([, variable]) => variable)];
  for (const [i, variable] of all.entries()) await variable.write(new Float32Array(variable.size).fill(value + i));
  const bytes = () => ggufBytes({ tensors: new Weights(all.map((variable, i) => [`${i}`, variable] as const)) });
  return { parameters, state, optimizer, bytes };
}

test("a checkpoint holds what the format says, and restores all of it", async () => {
  const [path, saved, loaded] = [scratchFile(), await filledWith(10), await filledWith(20)];
  const info = { step: 2 ** 33, epoch: 2, batch: 3, user: { note: "é", best: [0.1] } };
  await saveCheckpoint(path, saved, info);
  expect(await loadCheckpoint(path, loaded)).toEqual(info);
  expect(await loaded.bytes()).toEqual(await saved.bytes());

  const file = await openGguf(path);
  expect([...file.metadata.keys()]).toEqual(["version", "step", "epoch", "batch", "user"].map((key) => `train.${key}`));
  expect(file.tensors.map(({ name }) => name).slice(0, 5)).toEqual([
    "layers[0].w",
    "layers[0].b",
    "train.state.random",
    "train.optimizer.step",
    "train.optimizer.mean.layers[0].w",
  ]);
  await file.close();

  const { parameters } = await filledWith(30);
  await loadCheckpoint(path, { parameters });
  expect((await parameters.tied.read()).data[0]).toBe(10);
});

test("a file that does not suit is a clear error, and changes nothing", async () => {
  const [path, other, target] = [scratchFile(), scratchFile(), await filledWith(20)];
  await saveCheckpoint(path, await filledWith(10));
  const before = await target.bytes();
  const refused = async (file: string, changes: object, code: string, text: string) => {
    await expect(loadCheckpoint(file, { ...target, ...changes })).rejects.toEqual(failure(code, text));
    expect(await target.bytes()).toEqual(before);
  };
  const { w } = target.parameters.layers[0];
  const wider = { layers: [{ w, b: device.variable({ shape: [3] }) }] };
  await refused(
    path,
    { parameters: wider },
    "FORMAT",
    'another model: "layers[0].b" is f16 [2] in the file, but f32 [3]',
  );
  await refused(path, { parameters: { layers: [{ w }] } }, "FORMAT", "but missing in this model");
  await refused(path, { state: { more: device.variable(0) } }, "FORMAT", "missing in the file");
  await refused(path, { optimizer: sgd(target.parameters) }, "FORMAT", "another optimiser");
  const disposed = device.variable(new Int32Array(2));
  await disposed.dispose();
  await refused(path, { state: { random: disposed } }, "DISPOSED", "disposed");

  const file = await openGguf(path);
  for (const [changes, code, text] of [
    [{ "train.version": 4 }, "UNSUPPORTED", "version 4"],
    [{ "train.version": undefined }, "FORMAT", "not a checkpoint"],
    [{ "train.step": "many" }, "FORMAT", "train.step"],
    [{ "train.user": "{" }, "FORMAT", "not JSON"],
  ] as const) {
    await writeGguf(other, { metadata: file.metadata.with(changes), tensors: file });
    await refused(other, {}, code, text);
  }
  await file.close();
  writeFileSync(other, readFileSync(path).subarray(0, -40));
  await refused(other, {}, "FORMAT", "");
});

test("a save that fails leaves the old checkpoint", async () => {
  const [path, contents] = [scratchFile(), await filledWith(10)];
  await saveCheckpoint(path, contents);
  const before = readFileSync(path);
  await expect(saveCheckpoint(path, contents, { user: 1n })).rejects.toEqual(failure("ARGUMENT", "not JSON"));
  await contents.optimizer.dispose();
  await expect(saveCheckpoint(path, contents)).rejects.toEqual(failure("DISPOSED", "disposed"));
  expect(readFileSync(path)).toEqual(before);
  expect(readdirSync(dirname(path))).toEqual(["run.gguf"]);
});
