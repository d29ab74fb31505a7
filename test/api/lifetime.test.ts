import { alibiSlopes, customOp, type Device, openDevice, type Tensor, type TensorSource } from "ggml-ts";
import { afterEach, beforeEach, describe, expect, test } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";
import { chain, cpuBackends, f32, failure, held, identityOf, longProgram, sourceOf, values } from "./support.js";

test("an array that JavaScript cannot make is an error with its size", async () => {
  expect(await failure(() => alibiSlopes(2 ** 45))).toMatch(/^OUT_OF_MEMORY: cannot allocate 281474976710656 bytes/);
});

describe.each(["reference", ...cpuBackends] as const)("%s", (backend) => {
  let device: Device;
  beforeEach(async () => {
    device = await openDevice({ backend, threads: 2 });
  });
  afterEach(() => device.dispose());

  describe("disposal", () => {
    test("is idempotent, cascades from the device, and makes every use throw", async () => {
      const weights = await device.load(sourceOf({ w: f32(1) }));
      const variable = device.variable(1);
      const program = device.compile((x: Tensor) => x.neg());
      await program.run(1);
      await Promise.all([device.dispose(), device[Symbol.asyncDispose]()]);
      const uses = [
        () => program.run(1),
        () => program.capture(1),
        () => program.explain(1),
        () => variable.read(),
        () => variable.write(2),
        () => variable.add(1),
        () => weights.get("w").read(),
        () => device.variable(1),
        () => device.compile(() => {}),
        () => device.evaluate([]),
        () => device.load(sourceOf({})),
      ];
      for (const use of uses) expect(await failure(use), String(use)).toMatch(/^DISPOSED/);
      for (const owned of [program, variable, weights, device]) await owned.dispose();
      expect(device.stats).toMatchObject({ variableBytes: 0, arenaBytes: 0 });
    });

    test("of a variable or a program leaves the rest usable", async () => {
      const variable = device.variable(1);
      const [captures, takes] = [device.compile(() => variable.neg()), device.compile((x: Tensor) => x.neg())];
      await Promise.all([captures.run(), takes.run(variable), variable.dispose(), variable.dispose()]);
      for (const use of [captures.run(), takes.run(variable), variable.read()].map(failure))
        expect(await use).toMatch(/^DISPOSED: Variable/);
      expect([(await takes.run(2)).item(), device.stats.variableBytes]).toEqual([-2, 0]);
      await takes.dispose();
      expect(await failure(takes.run(2))).toMatch(/^DISPOSED: the program/);
    });

    test("lets the runs that have been started finish", async () => {
      const { program, identity, steps } = longProgram(device);
      const runs = [program.run(), program.run()];
      await Promise.all([identity.dispose(), program.dispose(), device.dispose()]);
      expect((await Promise.all(runs)).map((result) => result.item())).toEqual([steps, steps]);
    });

    test("by a custom op waits for the op's own run, as does any work that it starts", async () => {
      const counter = device.variable(0);
      let started: Promise<unknown[]> | undefined;
      const meddle = customOp({
        name: "meddle",
        result: ({ shape }) => ({ shape }),
        compute() {
          started ??= Promise.all([held(counter), device.dispose()]);
        },
      });
      const { identity } = longProgram(device);
      await device.compile(() => counter.assign(chain(meddle(identity), identity, 3).max())).run();
      expect(await started).toEqual([[3], undefined]);
    });

    test("returns all memory to the heap, after failures and forgotten plans too", async () => {
      const cycle = async (): Promise<unknown> => {
        const own = await openDevice({ backend, threads: 2 });
        const weight = own.variable(identityOf(32), { frozen: true });
        const program = own.compile((rows: Tensor) => weight.getRows(rows).linear(weight));
        for (let count = 1; count < 70; count++) await program.run(new Int32Array(count));
        expect(await failure(program.run(Int32Array.of(32)))).toMatch(/^INDEX/);
        await own.dispose();
        const { blocks, usedBytes } = heapUsage();
        return { blocks, usedBytes };
      };
      // The first cycle makes what the process keeps: the threads' scratch memory.
      const warm = await cycle();
      expect(await cycle()).toEqual(warm);
    });
  });

  describe("load", () => {
    const source = sourceOf({ small: f32(1, 2), empty: f32(), large: new Float32Array(5e6).map((_, i) => i) });

    test("reports progress, freezes what is asked, and gives a source in turn", async () => {
      const reports: { loaded: number; total: number }[] = [];
      const weights = await device.load(source, {
        frozen: ({ name }) => name !== "small",
        onProgress: (report) => reports.push(report),
      });
      const total = 20_000_008;
      expect(reports).toEqual([8, 8 + 2 ** 24, total].map((loaded) => ({ loaded, total })));
      expect([...weights].map(([, { frozen }]) => frozen)).toEqual([false, true, true]);
      const copy = await device.load(weights);
      expect(await held(copy.get("small"))).toEqual([1, 2]);
      expect(values(await device.evaluate(copy.get("large").slice(0, 2 ** 22 - 1, 2 ** 22 + 1)))).toEqual([
        2 ** 22 - 1,
        2 ** 22,
      ]);
      expect(await failure(() => copy.get("smal"))).toMatch(/^NOT_FOUND.*the nearest are "small"/);
    });

    test.each([0, 1, 3])("keeps nothing if it is aborted after %i chunks", async (chunks) => {
      const controller = new AbortController();
      let left = chunks;
      const onProgress = (): void => (left-- === 0 ? controller.abort() : undefined);
      onProgress();
      expect(await failure(device.load(source, { signal: controller.signal, onProgress }))).toMatch(/^ABORTED/);
      expect(device.stats.variableBytes).toBe(0);
    });

    test("can be aborted by a timer, though its source never waits", async () => {
      const tensors = Array.from({ length: 200 }, (_, i) => ({ name: `t${i}`, dtype: "f32" as const, shape: [1] }));
      const blocking: TensorSource = {
        tensors,
        readBytes: async () => void Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1),
      };
      expect(await failure(device.load(blocking, { signal: AbortSignal.timeout(1) }))).toMatch(/^ABORTED/);
    });

    test("keeps nothing if its source fails or is malformed", async () => {
      const error = new Error("the disk is gone");
      const failing: TensorSource = {
        ...source,
        readBytes: (name, ...rest) => (name === "large" ? Promise.reject(error) : source.readBytes(name, ...rest)),
      };
      const { blocks } = heapUsage();
      await expect(device.load(failing)).rejects.toBe(error);
      const [first] = source.tensors;
      for (const bad of [
        first,
        { name: "b", dtype: "q8_0", shape: [33] },
        { name: "b", dtype: "f32", shape: [-1] },
      ] as const) {
        expect(await failure(device.load({ ...source, tensors: [first, bad] }))).toMatch(/^(ARGUMENT|SHAPE)/);
      }
      expect(heapUsage().blocks).toBe(blocks);
    });

    test("fails if the device is disposed of, which waits for the read in progress", async () => {
      let finish = (): void => {};
      const loading = failure(
        device.load({
          ...source,
          readBytes: () =>
            new Promise((resolve) => {
              finish = resolve;
            }),
        }),
      );
      const disposal = device.dispose();
      await new Promise(setImmediate);
      expect(device.stats.variableBytes).toBeGreaterThan(0);
      finish();
      await disposal;
      expect([await loading, device.stats.variableBytes]).toEqual([expect.stringMatching(/^DISPOSED/), 0]);
    });
  });
});
