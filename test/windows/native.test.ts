// These need Windows on x86-64, or `.ci/wine`.
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";
import { Worker } from "node:worker_threads";
import { openDevice } from "ggml-ts";
import * as compat from "ggml-ts/compat";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { nativeEngine } from "../../src/backends/cpu/engines/native.js";
import { encoded } from "../dtypes/support.js";

function countNativeKernels(): () => number {
  const acquire = vi.spyOn((nativeEngine() as Engine).kernels, "acquire");
  onTestFinished(() => acquire.mockRestore());
  return () => acquire.mock.calls.length;
}

describe("on Windows", () => {
  test("auto takes native code", async () => {
    const device = await openDevice();
    expect(device.info).toMatchObject({ backend: "native", fallbackReason: undefined });
    device.dispose();
  });

  test("compat takes native code", () => {
    const kernels = countNativeKernels();
    const ctx = compat.ggml_init({ mem_size: 2 ** 24, mem_buffer: null, no_alloc: false });
    const x = compat.ggml_set_f32(compat.ggml_new_tensor_2d(ctx, compat.GGML_TYPE_F32, 256, 256), 1);
    const sum = compat.ggml_sum(ctx, compat.ggml_mul_mat(ctx, x, x));
    const graph = compat.ggml_new_graph(ctx);
    compat.ggml_build_forward_expand(graph, sum);
    compat.ggml_graph_compute_with_ctx(ctx, graph, 3);
    expect(compat.ggml_get_f32_1d(sum, 0)).toBe(256 ** 3);
    expect(kernels()).toBeGreaterThan(0);
    compat.ggml_free(ctx);
  });

  test("the quantiser takes native code, and gives the scalar encoder's bytes", () => {
    const kernels = countNativeKernels();
    const values = Float32Array.from({ length: 2 ** 16 }, (_, i) => Math.sin(i * i));
    const expected = encoded("q4_0", values);
    const actual = new Uint8Array(expected.length);
    compat.ggml_quantize_chunk(compat.GGML_TYPE_Q4_0, values, actual, 0, 256, 256, null);
    expect(Buffer.from(actual).equals(expected)).toBe(true);
    expect(kernels()).toBeGreaterThan(0);
  });

  test("a worker's power throttling is turned off for good, and the caller's until the pool is idle", () => {
    const program = (name: string): string => fileURLToPath(new URL(`../runtime/programs/${name}`, import.meta.url));
    const env = {
      ...process.env,
      SABOTAGE: "log throttling",
      NODE_OPTIONS: `-r ${JSON.stringify(program("sabotage.cjs"))}`,
    };
    const { stdout, stderr } = spawnSync(process.execPath, [program("scenarios.mjs"), "runThenIdle", "native"], {
      env,
      encoding: "utf8",
    });
    const calls = stderr
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
    const of = (thread: number): unknown[] => calls.filter((call) => call.thread === thread).map(({ state }) => state);
    const [off, managed] = [
      [1, 1, 0],
      [1, 0, 0],
    ];
    expect(JSON.parse(stdout)).toBe(2);
    expect(calls.every(({ result }) => result !== 0)).toBe(true);
    expect(of(1)).toEqual([off]);
    expect([of(0)[0], of(0).at(-1)]).toEqual([off, managed]);
  });

  test("a worker's code is freed when the worker is terminated", async () => {
    const host = JSON.stringify(new URL("../../dist/base/host/native.js", import.meta.url));
    const script = `
    const { parentPort } = require("node:worker_threads");
    parentPort.on("message", () => {});
    import(${host}).then(({ loadNativeHost }) => parentPort.postMessage(loadNativeHost().mapCode(Uint8Array.of(0xc3))));`;
    const worker = new Worker(script, { eval: true, execArgv: [] });
    const [address] = await once(worker, "message");
    const query = createRequire(import.meta.url)("koffi")
      .load("kernel32.dll")
      .func("size_t VirtualQuery(intptr_t, void *, size_t)");
    const [PROTECT_FIELD, PAGE_EXECUTE_READ] = [9, 0x20];
    const protection = (): number => {
      const information = new Uint32Array(12);
      expect(query(address, information, information.byteLength)).toBe(information.byteLength);
      return information[PROTECT_FIELD];
    };
    expect(protection()).toBe(PAGE_EXECUTE_READ);
    await worker.terminate();
    expect(protection()).not.toBe(PAGE_EXECUTE_READ);
  });
});
