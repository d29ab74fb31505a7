// Prints the milliseconds from opening a device and a model to the second token that follows a short prompt.
import { pathToFileURL } from "node:url";

const [folder, threads, path] = process.argv.slice(2);
const { openDevice } = await import(pathToFileURL(`${folder}/dist/index.js`));
const { loadModel } = await import(pathToFileURL(`${folder}/dist/models/index.js`));

const start = performance.now();
const model = await loadModel(await openDevice({ threads: Number(threads) }), path);
let tokens = 0;
for await (const _ of model.generate("once upon a time", { maxTokens: 2, temperature: 0 })) {
  if (++tokens === 2) console.log(performance.now() - start);
}
