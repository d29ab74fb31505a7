// Trains an adapter with the default settings, and prints the seconds that it took and the peak RSS in bytes.
import { readFileSync } from "node:fs";
import { openDevice } from "ggml-ts";
import { finetune, loadModel } from "ggml-ts/models";
import { peakMemory } from "./peak-memory.mjs";

const [threads, path, steps] = process.argv.slice(2);
const start = performance.now();
const model = await loadModel(await openDevice({ threads: Number(threads) }), path);
const text = readFileSync(new URL("../../docs/architecture.md", import.meta.url), "utf8");
await finetune(model, { text }, { steps: Number(steps) });
console.log((performance.now() - start) / 1000);
console.log(peakMemory());
