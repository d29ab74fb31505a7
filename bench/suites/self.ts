// What threads and dispatch cost, with no peer.
import { openDevice, type Tensor } from "ggml-ts";
import { type Contender, checkAgreement, interleave, median, ratios } from "../measure.js";
import { resident } from "../ours.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";
import { randomValues } from "../workloads.js";

const NODES = 1000;
const FEW_THREADS = 2;
const MANY_THREADS = 16;
const MOST_SLOWDOWN = 3;
const MOST_MICROSECONDS = 20;

async function chain(length: number, threads: number): Promise<Contender> {
  const device = await openDevice({ backend: "native", threads, debug: { fusion: false } });
  const step = device.variable(randomValues(length, 0));
  let sum: Tensor = device.variable(randomValues(length, 1));
  for (let i = 0; i < NODES; i++) sum = sum.add(step);
  return resident(`${threads} threads`, device, [sum]);
}

async function tooManyThreads(length: number, { rounds }: Settings): Promise<string[]> {
  const contenders = [await chain(length, MANY_THREADS), await chain(length, FEW_THREADS)];
  await checkAgreement(contenders, 0);
  const [many, few] = await interleave(contenders, rounds);
  for (const contender of contenders) await contender.dispose();
  const slowdowns = ratios(many, few);
  return [
    formatSpread(slowdowns, "x"),
    formatGoal(`within ${MOST_SLOWDOWN}x`, median(slowdowns) <= MOST_SLOWDOWN),
    [many, few].map((seconds) => `${(median(seconds) * 1e3).toFixed(2)} ms`).join(" against "),
  ];
}

/** From host data to a host result, as a caller would use it. */
async function tinyProgram({ threads, rounds }: Settings): Promise<string[]> {
  await using device = await openDevice({ backend: "native", threads });
  const program = device.compile(({ x }) => x.mul(2).add(1));
  const x = Float32Array.of(1, 2, 3, 4);
  const { data } = await program.run({ x });
  if (data.join() !== "3,5,7,9") throw new Error(`2x + 1 of ${x} gave ${data}`);
  const [seconds] = await interleave([{ run: () => program.run({ x }) }], rounds);
  const microseconds = seconds.map((each) => each * 1e6);
  return [
    formatSpread(microseconds, " us"),
    formatGoal(`under ${MOST_MICROSECONDS} us`, median(microseconds) < MOST_MICROSECONDS),
  ];
}

export function selfSuite(settings: Settings): Suite {
  return {
    title: "ggml-ts by itself. The nodes are dependent additions, with fusion off.",
    columns: [
      { heading: "time", width: 22 },
      { heading: "goal", width: 19 },
    ],
    rows: [
      // Too small to be shared among threads, and large enough.
      ...[1024, 131072].map((length) => ({
        name: `${MANY_THREADS} threads against ${FEW_THREADS}, ${NODES} nodes of ${length} values`,
        measure: () => tooManyThreads(length, settings),
      })),
      { name: "warm run of a tiny program", measure: () => tinyProgram(settings) },
    ],
  };
}
