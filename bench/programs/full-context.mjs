// Fills a model's context in batches, decodes its last token, and prints the peak RSS in bytes.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, threads, path, ...sizes] = process.argv.slice(2);
const { openDevice } = await import(pathToFileURL(`${folder}/dist/index.js`));
const { loadModel } = await import(pathToFileURL(`${folder}/dist/models/index.js`));

const [contextLength, batch] = sizes.map(Number);
const model = await loadModel(await openDevice({ threads: Number(threads) }), path);
const session = model.createSession({ contextLength });
const tokens = Array.from({ length: contextLength - 1 }, (_, i) => i % model.vocabularySize);
for (let at = 0; at < tokens.length; at += batch) await session.feed(tokens.slice(at, at + batch));
await session.feed([0]);
// getrusage would also count what the parent held when it forked.
console.log(/VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] * 1024);
