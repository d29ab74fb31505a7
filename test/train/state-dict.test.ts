import { openDevice, type Variable } from "ggml-ts";
import { openGguf, tensorsOf, writeGguf } from "ggml-ts/gguf";
import { type Layer, layers, loadStateDict, stateDict } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { failure, scratchFile } from "./fit-support.js";

const device = await openDevice();
afterAll(() => device.dispose());

function network(seed: number): Layer {
  const nn = layers(device, { seed });
  return nn.sequential({ blocks: nn.sequential([nn.dropout(), nn.batchNorm(2)]), head: nn.linear(2, 1) });
}

const valuesOf = (layer: Pick<Layer, "parameters" | "state">) =>
  Promise.all([...stateDict(layer)].map(async ([, variable]) => [...(await variable.read()).data]));

const vector = (...values: number[]) => ({ data: Float32Array.from(values), shape: [values.length] });

test("a state dict has PyTorch's names and no random state, and goes through a file", async () => {
  const [saved, loaded, path] = [network(1), network(2), scratchFile()];
  const tensors = stateDict(saved);
  expect(tensors.tensors.map(({ name }) => name)).toEqual([
    ...["blocks.1.weight", "blocks.1.bias", "head.weight", "head.bias"],
    ...["blocks.1.running_mean", "blocks.1.running_var", "blocks.1.num_batches_tracked"],
  ]);
  await tensors.get("blocks.1.num_batches_tracked").write(7);
  await writeGguf(path, { tensors });
  await using file = await openGguf(path);
  expect(await loadStateDict(loaded, file)).toEqual({ missing: [], unexpected: [] });
  expect(await valuesOf(loaded)).toEqual(await valuesOf(saved));
});

test("dtypes are converted, a tied variable needs one name, and a batch norm no count", async () => {
  const tied = device.variable({ shape: [2] });
  const model = { parameters: { a: tied, b: tied }, state: { num_batches_tracked: device.variable(3) } };
  await loadStateDict(model, tensorsOf({ b: { ...vector(1.5, -2), dtype: "bf16" } }));
  expect(await valuesOf(model)).toEqual([[1.5, -2], [1.5, -2], [3]]);
});

test("a source that does not fit changes nothing, unless only its names differ and strict is off", async () => {
  const model = network(1);
  const before = await valuesOf(model);
  const partial = tensorsOf({ "head.bias": vector(9), "module.x": vector(1) });
  await expect(loadStateDict(model, partial)).rejects.toEqual(failure("NOT_FOUND", 'source lacks "blocks.1.weight"'));
  await expect(loadStateDict(model, partial)).rejects.toEqual(failure("NOT_FOUND", 'network lacks "module.x"'));
  const misshapen = tensorsOf({ "head.bias": vector(9), "head.weight": vector(1, 2) });
  await expect(loadStateDict(model, misshapen, { strict: false })).rejects.toEqual(
    failure("SHAPE", '"head.weight" is [2]'),
  );
  await expect(loadStateDict(model.parameters as never, partial)).rejects.toEqual(failure("ARGUMENT", "needs a layer"));
  await expect(loadStateDict(model, "model.safetensors" as never)).rejects.toEqual(failure("ARGUMENT", "TensorSource"));
  expect(await valuesOf(model)).toEqual(before);

  const { missing, unexpected } = await loadStateDict(model, partial, { strict: false });
  expect([missing.length, unexpected]).toEqual([5, ["module.x"]]);
  expect(await valuesOf(model)).toEqual(before.with(3, [9]));
});

test("state that only has the dtype and shape of a random state is kept", () => {
  const state = { counts: device.variable(Int32Array.of(1, 2)) };
  expect(stateDict({ parameters: {}, state }).get("counts")).toBe(state.counts);
});

test("a parameter and a state variable cannot share a name", () => {
  const one = (): Record<string, Variable> => ({ w: device.variable(0) });
  expect(() => stateDict({ parameters: one(), state: one() })).toThrow(failure("ARGUMENT", 'the name "w"'));
});
