import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { openDevice, type TensorSource, type Variable } from "../../src/index.js";
import { WeightLoader } from "../../src/models/weights/load.js";
import { stored } from "../../src/models/weights/stored.js";

test("a computed weight waits for its sources without holding up the device's other runs", async () => {
  const device = await openDevice({ backend: "reference" });
  const x = device.variable(Float32Array.of(3, 4));
  let other: number[] = [];
  const checkpoint: TensorSource = {
    tensors: [{ name: "w", dtype: "f32", shape: [2] }],
    async readBytes(_name, target) {
      await sleep(5);
      // If the loader were ahead of this in the queue, neither would end.
      other = [...(await device.evaluate(x.add(1))).data];
      target.set(new Uint8Array(Float32Array.of(1, 2).buffer));
    },
  };
  const tree = stored.computed(stored.tensor("w", [2]), (w) => w.mul(2));
  const options = { type: undefined, optionalPrefix: "", ignore: [], needsHead: false, checkUnused() {} };
  const doubled = (await new WeightLoader(device, false, 0).load(checkpoint, tree, options)) as Variable;
  expect([other, [...(await doubled.read()).data]]).toEqual([
    [4, 5],
    [2, 4],
  ]);
  await device.dispose();
});
