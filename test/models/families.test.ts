import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { afterAll, test } from "vitest";
import { expectTransformersLogits, FAMILIES, family, familyFolder } from "./families.js";

// The heavy suite runs these on every CPU backend, and from GGUF.
const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

test.each(FAMILIES)("%s gives transformers' logits whole, in pieces and after truncate", async (name) => {
  const model = await loadModel(device, familyFolder(name), { type: "f32" });
  await expectTransformersLogits(model, family(name));
  await model.dispose();
});
