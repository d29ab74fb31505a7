// For each size after the first, prints how many milliseconds longer its first run takes than the median of three more.
import { openDevice } from "ggml-ts";
import { median } from "../measure.js";
import { loadNetwork, type NetworkName, networkStep } from "../networks.js";

const [threads, name, ...sizes] = process.argv.slice(2);
const compute = await loadNetwork(await openDevice({ threads: Number(threads) }), name as NetworkName);
for (const [i, size] of sizes.entries()) {
  const { input } = networkStep(name as NetworkName, Number(size));
  const times: number[] = [];
  for (let run = 0; run < 4; run++) {
    const start = performance.now();
    await compute(input);
    times.push(performance.now() - start);
  }
  if (i > 0) console.log(times[0] - median(times.slice(1)));
}
