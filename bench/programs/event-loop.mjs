// Prints the longest wait of a 1 ms timer, in milliseconds, during loading, the first prefill and the first decode.
import { pathToFileURL } from "node:url";

const [folder, threads, path] = process.argv.slice(2);
const { openDevice } = await import(pathToFileURL(`${folder}/dist/index.js`));
const { loadModel } = await import(pathToFileURL(`${folder}/dist/models/index.js`));

const longest = [0, 0, 0];
let phase = 0;
let last = { time: performance.now(), phase };
// A hold that runs on into the next phase counts whole, for the phase in which it began.
function tick() {
  const time = performance.now();
  longest[last.phase] = Math.max(longest[last.phase], time - last.time);
  last = { time, phase };
}
const timer = setInterval(tick, 1);

const model = await loadModel(await openDevice({ threads: Number(threads) }), path);
phase = 1;
const generation = model.generate("once upon a time ".repeat(32), { maxTokens: 2, temperature: 0 });
for await (const _ of generation) phase = 2;
tick();
clearInterval(timer);
if (generation.summary.generatedTokens !== 2) throw new Error("the model ended before its first decode");
console.log(longest.join("\n"));
