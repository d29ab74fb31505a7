// node --expose-gc workers.mjs BACKEND COUNT: uses the library in workers that end in each way, and prints the footprints.
import assert from "node:assert/strict";
import { once } from "node:events";
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";
import { watch } from "./footprint.mjs";

const ENDINGS = ["returns", "is terminated when idle", "is terminated in mid-run", "exits in mid-run"];

async function compute({ backend, ending, index }) {
  const { openDevice } = await import("ggml-ts");
  const { solve } = await import("./problems.mjs");
  const device = await openDevice({ backend, threads: 2 });
  const ones = device.variable({ data: new Float32Array(384 * 384).fill(1), shape: [384, 384] });
  const program = device.compile(() => ones.matmul(ones).min());
  const run = async () => assert.equal((await program.run()).item(), 384);
  // Its pool's worker starts now, and joins in after a while.
  await run();
  for (let number = 0; number < 12; number++) await solve(device, 12 * index + number);
  parentPort.postMessage("right");
  if (ending === "is terminated when idle") parentPort.on("message", () => {});
  if (ending === "exits in mid-run") setTimeout(() => process.exit(), 4 * index);
  while (ending.endsWith("mid-run")) await run();
}

async function supervise(backend, index) {
  const ending = ENDINGS[index % ENDINGS.length];
  const worker = new Worker(new URL(import.meta.url), { workerData: { backend, ending, index } });
  const [ended, answered] = [once(worker, "exit"), once(worker, "message")];
  assert.deepEqual(await answered, ["right"]);
  if (ending.includes("terminated")) setTimeout(() => worker.terminate(), 4 * index);
  await ended;
}

if (isMainThread) {
  const [backend, count] = process.argv.slice(2);
  console.log(JSON.stringify({ footprints: await watch(Number(count), (index) => supervise(backend, index)) }));
} else await compute(workerData);
