// node survive.mjs BACKEND: runs until a sabotaged worker fails a run, and then once more.
import { openDevice } from "../../../dist/index.js";

const device = await openDevice({ backend: process.argv[2], threads: 2 });
const ones = device.variable({ data: new Float32Array(512 * 512).fill(1), shape: [512, 512] });
const runs = device.variable(0);
const program = device.compile(() => {
  runs.assign(runs.add(1));
  return ones.matmul(ones).min();
});

let finished = 0;
try {
  for (; finished < 5000; finished++) await program.run();
} catch ({ code, message }) {
  const uncounted = (await runs.read()).item() - finished;
  console.log(JSON.stringify({ code, message, uncounted, result: (await program.run()).item() }));
}
