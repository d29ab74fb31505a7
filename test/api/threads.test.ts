import { spawnSync } from "node:child_process";
import { fileURLToPath } from "node:url";
import { openDevice, type Tensor } from "ggml-ts";
import { describe, expect, onTestFinished, test } from "vitest";
import { abortedAtLook, chain, cpuBackends, failure, identityOf } from "./support.js";

const path = (relative: string): string => fileURLToPath(new URL(relative, import.meta.url));

describe.each(cpuBackends)("%s", (backend) => {
  /** A graph of twice `steps` nodes, and a run that checks every element of its result. */
  async function prepare(threads: number, size: number, steps: number) {
    const device = await openDevice({ backend, threads });
    onTestFinished(() => device.dispose());
    const identity = device.variable(identityOf(size));
    const program = device.compile((start: Tensor) => chain(start.expand([size, size]), identity, steps));
    return async (start: number, signal?: AbortSignal): Promise<void> => {
      const { data } = await program.run(start, { signal });
      expect([data.length, data.every((value) => value === start + steps)]).toEqual([size * size, true]);
    };
  }

  test("100 nodes on 4 threads can be cancelled at any point, and run again", async () => {
    const run = await prepare(4, 128, 50);
    const outcomes = new Set<string>();
    for (let look = 2; look < 100; look += 3) {
      outcomes.add(await failure(run(look, abortedAtLook(look))));
      await run(-look);
    }
    outcomes.delete("no error");
    expect([...outcomes]).toEqual(["ABORTED: the operation was aborted"]);
  });

  test("devices of 1 and 6 threads run in turn, and at once", async () => {
    const runs = [await prepare(1, 192, 5), await prepare(6, 192, 5)];
    for (let i = 0; i < 20; i++) await runs[i % 2](i);
    await Promise.all(Array.from({ length: 20 }, (_, i) => runs[i % 2](i)));
  });

  test("1,000 small nodes are right on 16 threads", async () => {
    const run = await prepare(16, 64, 500);
    for (const start of [1, 2, 3]) await run(start);
  });

  test("a worker that dies rejects one run; the next is right, and the process ends with its device open", () => {
    const args = [path("programs/survive.mjs"), backend];
    const preload = JSON.stringify(path("../runtime/programs/sabotage.cjs"));
    const env = { ...process.env, SABOTAGE: "worker dies", NODE_OPTIONS: `--require ${preload}` };
    const { status, stdout, stderr } = spawnSync(process.execPath, args, { env, encoding: "utf8", timeout: 60_000 });
    expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
    expect(JSON.parse(stdout)).toEqual({
      code: "BACKEND",
      message: expect.stringMatching(/worker thread died/),
      uncounted: 0,
      result: 512,
    });
  });
});
