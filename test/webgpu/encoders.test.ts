import { openDevice } from "ggml-ts";
import { afterAll, test } from "vitest";
import { encoderCase, encoderFolder, expectRecorded } from "../models/encoders.js";

const device = await openDevice({ backend: "webgpu" });
afterAll(() => device.dispose());

// Between them: token types, a relative bias, windows, a causal mask and dense layers.
test.each(["bert-reranker", "mpnet-classifier", "modernbert-tagger", "qwen3-embedder", "gemma3-embedder"])(
  "%s gives what transformers does",
  (name) => expectRecorded(device, encoderFolder(name), encoderCase(name)),
);
