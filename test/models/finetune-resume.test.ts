import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Device, openDevice } from "ggml-ts";
import { finetune, loadModel } from "ggml-ts/models";
import { afterAll, expect, test, vi } from "vitest";
import { edited, failure, temporaryFolder } from "./support.js";

const backends = ["auto", "wasm", "reference"] as const;
const devices = await Promise.all(backends.map((backend) => openDevice({ backend })));
afterAll(() => Promise.all(devices.map((device) => device.dispose())));

test.each(["f32", "q4_0"] as const)("a checkpoint knows its %s model, wherever that is", async (type) => {
  const checkpoint = { path: join(temporaryFolder(), "run.checkpoint"), onResume: vi.fn() };
  const tune = async (folder: string, device: Device = devices[0]) => {
    await using model = await loadModel(device, folder, { type });
    return await finetune(
      model,
      { text: "The cat sat on the mat. ".repeat(9) },
      { steps: 2, contextLength: 8, checkpoint },
    );
  };
  const { validations } = await tune(edited("llama-tied", {}));

  const retrained = edited("llama-tied", {});
  const weights = readFileSync(join(retrained, "model.safetensors"));
  // The sign of one weight.
  weights[weights.length - 1] ^= 0x80;
  writeFileSync(join(retrained, "model.safetensors"), weights);
  await expect(tune(retrained)).rejects.toEqual(failure("ARGUMENT", /made with another model: the frozen weights/));
  await expect(tune(edited("llama-tied", { "config.json": { rms_norm_eps: 0.1 } }))).rejects.toEqual(
    failure("ARGUMENT", /another model, whose "rms_norm_eps" was .*, not 0.1/),
  );
  expect(checkpoint.onResume).not.toHaveBeenCalled();

  for (const device of devices) {
    const moved = edited("llama-tied", { "config.json": { _name_or_path: "elsewhere" } });
    expect((await tune(moved, device)).validations.map(({ step }) => step)).toEqual(
      validations.map(({ step }) => step),
    );
  }
  expect(checkpoint.onResume.mock.calls).toEqual(devices.map(() => [{ step: 2 }]));
});
