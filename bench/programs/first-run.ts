// Prints the milliseconds that a port's first run takes beyond a later one: tracing, planning and generating kernels.

import { drawOperands, preparePort } from "../ports/contender.js";
import { PORTS } from "../ports/index.js";

const work = PORTS.find(({ name }) => name === process.argv[2]);
if (!work) throw new Error(`there is no port named "${process.argv[2]}"`);
const signature = JSON.parse(process.argv[3]);
const ours = await preparePort(work, await drawOperands(work, signature), signature, 1);

async function timeRun(): Promise<number> {
  const start = performance.now();
  await ours.run();
  return performance.now() - start;
}

console.log(Math.max(0, (await timeRun()) - Math.min(await timeRun(), await timeRun())));
await ours.dispose();
