// Prints what the process and the device hold early in a long run, and 10,000 steps later. Needs --expose-gc.
import { train } from "./noisy.mjs";

const samples = [];
// An epoch has 1,000 steps, and its last batch is ragged.
await train(JSON.parse(process.argv[2]), 17_770, (device) => ({
  epochs: 13,
  onStep({ step }) {
    if (step !== 2500 && step !== 12_500) return;
    globalThis.gc();
    globalThis.gc();
    const { heapUsed, external } = process.memoryUsage();
    return samples.push({ heapUsed, external, stats: device.stats }) === 2 && "stop";
  },
}));
console.log(JSON.stringify(samples));
