import { conv2d, openDevice, rope, tensor } from "ggml-ts";
import { ggufBytes, openGguf } from "ggml-ts/gguf";
import { finetune, loadEmbeddingModel, loadModel, perplexity } from "ggml-ts/models";
import { adamW, fit, sgd } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { collect, failure, fixture } from "../models/support.js";
import { numbers, scalar, scratchFile, squareModel } from "../train/fit-support.js";

const device = await openDevice();
afterAll(() => device.dispose());

/** Each of these options, set to null. */
const nulls = (names: string): object => Object.fromEntries(names.split(" ").map((name) => [name, null]));
const text = "The cat sat on the mat, and then the other cat's hat is 12.\n".repeat(4);

test("null leaves an option of loading, generation or a chat unset", async () => {
  const loading = nulls("type gpuLayers lora loraScale signal onProgress");
  await using model = await loadModel(device, fixture("llama-3"), loading);
  const expected = await collect(model.generate("The cat", { seed: 1, maxTokens: 5 }));
  const unset = nulls("stop signal temperature topK topP minP repetitionPenalty processLogits");
  expect(await collect(model.generate("The cat", { ...unset, seed: 1, maxTokens: 5 }))).toEqual(expected);

  await using session = model.createSession({ contextLength: 8, cacheType: null });
  const generation = session.generate([5], { temperature: 0, maxTokens: null, stop: null, seed: null });
  await collect(generation);
  expect(generation.summary.reason).toBe("context");

  await using chat = model.createChat(nulls("system messages template variables contextLength cacheType"));
  expect(chat.messages).toEqual([]);
  expect(() => model.generate("The", nulls("maxToken"))).toThrow(failure("ARGUMENT", /no option "maxToken"/));
});

test("null leaves an option of perplexity, fine-tuning or embedding unset", async () => {
  await using model = await loadModel(device, fixture("llama-tied"));
  const unset = { maxChunks: null, signal: null, onProgress: null };
  expect(await perplexity(model, text, { ...unset, contextLength: 16 })).toEqual(
    await perplexity(model, text, { contextLength: 16 }),
  );
  const adapterWith = async (options: object): Promise<Uint8Array> =>
    ggufBytes((await finetune(model, { text }, { ...options, steps: 1, contextLength: 16 })).adapter);
  const tuning = nulls("epochs batchSize learningRate rank alpha targets validation validateEvery seed signal onStep");
  const checkpoint = { path: scratchFile(), everySteps: null, onResume: null };
  expect(await adapterWith({ ...tuning, checkpoint })).toEqual(await adapterWith({ checkpoint: null }));

  await using embedder = await loadEmbeddingModel(device, fixture("../embeddings/bert"), nulls("pooling normalize"));
  const vector = await embedder.embed("cat", { truncate: null, signal: null, onProgress: null });
  expect(vector).toEqual(await embedder.embed("cat"));
});

test.each([sgd, adamW])("null leaves an option of fit or of an optimiser unset", async (optimize) => {
  const trained = async (tuning: object, options: object): Promise<number> => {
    const model = squareModel(device);
    await fit(model, numbers(1, 2, 3), { ...options, optimizer: optimize(model.parameters, tuning) });
    return scalar(model.parameters.w);
  };
  const options = nulls("epochs batchSize shuffle seed validation microBatchSize schedule nonFinite checkpoint onStep");
  expect(await trained(nulls("learningRate weightDecay groups"), options)).toBe(await trained({}, {}));
});

test("null leaves an option of an op or a file unset", async () => {
  const x = tensor(Float32Array.from({ length: 16 }, (_, i) => i)).reshape([1, 1, 4, 4]);
  const positions = tensor(Int32Array.of(0, 1, 2, 3));
  expect(await device.evaluate(conv2d(x, x, nulls("stride padding dilation groups bias")))).toEqual(
    await device.evaluate(conv2d(x, x)),
  );
  expect(await device.evaluate(rope(x, positions, nulls("base offset yarn dimensions")))).toEqual(
    await device.evaluate(rope(x, positions)),
  );
  const unset = nulls("signal onProgress");
  await using file = await openGguf(await ggufBytes({ metadata: { a: "b" } }, unset), unset);
  expect(file.tensors).toEqual([]);
});
