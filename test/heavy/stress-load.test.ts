import { setImmediate as turn } from "node:timers/promises";
import { attention, conv2d, type Device, openDevice, type Tensor } from "ggml-ts";
import { describe, expect, onTestFinished, test } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";
import { chain, cpuBackends, failure, identityOf } from "../api/support.js";
import { problem, solve } from "./stress/problems.mjs";

type Backend = "reference" | (typeof cpuBackends)[number];

const times = <T>(length: number, make: (index: number) => T): T[] => Array.from({ length }, (_, index) => make(index));

async function open(backend: Backend, threads = 2): Promise<Device> {
  const device = await openDevice({ backend, threads });
  onTestFinished(() => device.dispose());
  return device;
}

/** Gives `start + 8`, after products that threads share, over several turns of the event loop. */
function longProgram(device: Device) {
  const identity = device.variable(identityOf(192), { frozen: true });
  const program = device.compile((start: Tensor) => {
    const result = chain(start.expand([192, 192]), identity, 8);
    return [result.min(), result.max()];
  });
  const check = async (start: number, signal?: AbortSignal): Promise<void> => {
    expect((await program.run(start, { signal })).map((each) => each.item())).toEqual([start + 8, start + 8]);
  };
  return { identity, program, check };
}

describe.each(cpuBackends)("%s", (backend) => {
  test("200 runs at once, of more programs than a device keeps plans, are right and in order", async () => {
    const device = await open(backend, 4);
    const { check } = longProgram(device);
    const counter = device.variable(0);
    const count = device.compile(() => {
      counter.assign(counter.add(1));
      return counter;
    });
    const counts: Promise<number>[] = [];
    const runs = times(200, (index) => {
      counts.push(count.run().then((result) => result.item()));
      return index % 4 === 0 ? check(index) : solve(device, 50 * index + 1 + index);
    });
    await Promise.all(runs);
    expect(await Promise.all(counts)).toEqual(times(200, (index) => index + 1));
  });

  test("of 200 runs at once, those that fail or are aborted leave the rest right", async () => {
    const device = await open(backend, 4);
    const { check, identity } = longProgram(device);
    const lookUp = device.compile((rows: Tensor) => identity.getRows(rows));
    const controllers = times(200, () => new AbortController());
    const outcomes = controllers.map(async ({ signal }, index) => {
      const outcome = await failure(index % 4 === 3 ? lookUp.run(Int32Array.of(192)) : check(index, signal));
      if (index % 4 === 0) controllers[index + 1].abort();
      return outcome.split(":")[0];
    });
    const kinds = [/^no error$/, /^(ABORTED|no error)$/, /^no error$/, /^INDEX$/];
    expect(await Promise.all(outcomes)).toEqual(times(200, (index) => expect.stringMatching(kinds[index % 4])));
    expect(await Promise.all(outcomes)).toContain("ABORTED");
  });

  test("disposal at any point of a run lets it finish, while another device takes the memory", async () => {
    const other = await open(backend);
    const spoil = () => other.variable({ data: new Float32Array(192 * 192).fill(Number.NaN), shape: [192, 192] });
    for (let round = 0; round < 30; round++) {
      const device = await openDevice({ backend, threads: 3 });
      const { identity, program, check } = longProgram(device);
      const runs = Promise.all(times(6, (index) => check(round + index)));
      for (let turns = 0; turns < round % 10; turns++) await turn();
      const disposal = [identity, program, device][round % 3].dispose();
      const spoilers = times(4, spoil);
      expect(await failure(check(0))).toMatch(/^DISPOSED/);
      await Promise.all([runs, disposal, device.dispose(), ...spoilers.map((variable) => variable.dispose())]);
    }
  });

  const VAST = 2 ** 20;
  test.each<[string, (one: Tensor) => Tensor]>([
    ["a map", (one) => one.expand([VAST, VAST, 64]).add(1)],
    ["a product", (one) => one.expand([VAST, VAST, 8, 8]).matmul(one.expand([8, 8]))],
    ["a convolution", (one) => conv2d(one.expand([VAST, 8, 256, 256]), one.expand([512, 8, 3, 3]))],
    [
      "attention",
      (one) => attention(...(times(3, () => one.expand([VAST, 1024, 1024, 64])) as [Tensor, Tensor, Tensor])),
    ],
  ])("%s that needs terabytes fails with their number, and the device goes on", async (_, build) => {
    const device = await open(backend);
    const program = device.compile(build);
    const { arenaBytes } = await program.explain(1);
    const [before, outcome, after] = [solve(device, 9998), failure(program.run(1)), solve(device, 9999)];
    expect(await outcome).toMatch(new RegExp(`^OUT_OF_MEMORY: cannot allocate ${arenaBytes} bytes`));
    await Promise.all([before, after]);
  });

  test("a variable that needs terabytes fails with their number, and the device goes on", async () => {
    const device = await open(backend);
    const outcome = await failure(() => device.variable({ shape: [VAST, VAST, 64] }));
    expect(outcome).toMatch(/^OUT_OF_MEMORY: cannot allocate 281474976710656 bytes/);
    await solve(device, 9999);
  });
});

test("devices of every backend and several thread counts run at once, while others come and go", async () => {
  const backends: Backend[] = ["reference", ...cpuBackends];
  const devices = await Promise.all(times(9, (index) => open(backends[index % backends.length], 1 + (index % 4))));
  const staying = devices.map(async (device, index) => {
    const check = device.info.backend === "reference" ? undefined : longProgram(device).check;
    for (let round = 0; round < 12; round++) await Promise.all([solve(device, 700 * round + index), check?.(round)]);
  });
  const passing = times(30, async (index) => {
    for (let turns = 0; turns < index; turns++) await turn();
    const device = await openDevice({ backend: cpuBackends[index % cpuBackends.length], threads: 2 });
    await Promise.all([longProgram(device).check(index), device.dispose()]);
  });
  await Promise.all([...staying, ...passing]);
});

// The heap never shrinks, so this comes last. Where pages cannot be given back, zeroing would touch all 4 GiB.
test.runIf(process.platform === "linux" && cpuBackends.length > 1)(
  "with WebAssembly's memory all but full, a run succeeds or runs out, at whichever allocation",
  async () => {
    const device = await open("wasm");
    const reserve = device.variable({ shape: [1024, 64] });
    for (let length = 2 ** 28; length >= 16; length /= 2) {
      const take = () => device.variable({ shape: [length] });
      while ((await failure(take)) === "no error");
      expect(await failure(take)).toMatch(`OUT_OF_MEMORY: cannot allocate ${4 * length} bytes`);
    }
    expect(heapUsage().usedBytes).toBeGreaterThan(2 ** 32 - 64);
    // These lie in a row, so that freeing them in turn widens one gap.
    await reserve.dispose();
    const crumbs = times(1024, () => device.variable({ shape: [64] }));

    const { input, weight, build, check } = problem(9897);
    const program = device.compile(({ x, w }) => build(x, w));
    const outcomes = new Set<string>();
    for (const crumb of crumbs) {
      outcomes.add((await failure(program.run({ x: input, w: weight }).then(check))).split(" with ")[0]);
      if (outcomes.has("no error")) break;
      await crumb.dispose();
    }
    // The arena, and then the job's table or its kernels.
    const refusal = expect.stringMatching(/^OUT_OF_MEMORY: cannot allocate \d+ bytes$/);
    expect([...outcomes]).toEqual([...times(Math.max(2, outcomes.size - 1), () => refusal), "no error"]);
  },
);
