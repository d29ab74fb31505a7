// Prints the milliseconds that a port's first run takes beyond a later one: tracing, planning and generating kernels.
import { PORTS } from "../ports/index.js";
import { drawOperands, preparePort } from "../ports/port.js";

const work = PORTS.find(({ name }) => name === process.argv[2]);
if (!work) throw new Error(`there is no port named "${process.argv[2]}"`);
const ours = await preparePort(await drawOperands(work), 1);

async function timeRun(): Promise<number> {
  const start = performance.now();
  await ours.run();
  return performance.now() - start;
}

console.log(Math.max(0, (await timeRun()) - Math.min(await timeRun(), await timeRun())));
await ours.dispose();
