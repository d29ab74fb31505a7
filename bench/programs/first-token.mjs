// Prints the milliseconds from opening a device and a model to the first token that follows a short prompt.
import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";

const [threads, path] = process.argv.slice(2);
const start = performance.now();
const model = await loadModel(await openDevice({ threads: Number(threads) }), path);
for await (const _ of model.generate("once upon a time", { maxTokens: 1, temperature: 0 })) {
  console.log(performance.now() - start);
}
