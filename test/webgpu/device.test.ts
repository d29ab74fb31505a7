import { spawnSync } from "node:child_process";
import { customOp, openDevice, scan, type Tensor } from "ggml-ts";
import * as g from "ggml-ts/compat";
import { tensorsOf } from "ggml-ts/gguf";
import { expect, onTestFinished, test, vi } from "vitest";
import { failure } from "../models/support.js";
import { gpuForTest, LEAST, wave } from "./support.js";

test("auto never takes WebGPU, and webgpu says what its adapter is", async () => {
  await using auto = await openDevice();
  await using device = await openDevice({ backend: "webgpu" });
  expect(auto.info.backend).not.toBe("webgpu");
  expect(device.info).toMatchObject({ backend: "webgpu", adapter: { name: expect.stringMatching(/\w/) } });
  if (/llvmpipe|swiftshader/i.test(device.info.adapter?.name ?? "")) expect(device.info.adapter?.isSoftware).toBe(true);
});

test("a warm run is one submission, and uploads only its inputs", async () => {
  const { device, gpu } = await gpuForTest();
  const [weight, total] = [device.variable(wave([64, 64]), { frozen: true }), device.variable({ shape: [2, 64] })];
  const program = device.compile(({ x }) => {
    total.assign(total.add(x.linear(weight).softmax()));
    return total.sum();
  });
  await program.run({ x: wave([2, 64]) });
  const [submit, write] = [vi.spyOn(gpu.queue, "submit"), vi.spyOn(gpu.queue, "writeBuffer")];
  expect((await program.run({ x: wave([2, 64], 2) })).item()).toBeCloseTo(4, 5);
  expect(submit).toHaveBeenCalledTimes(1);
  expect(write.mock.calls.map(([, , data]) => data.byteLength)).toEqual([2 * 64 * 4]);
});

test("a long loop shares its bind groups between iterations, and a longer one runs on the CPU", async () => {
  const { device, gpu } = await gpuForTest();
  const fibonacci = (length: number) =>
    device.compile(
      (x: Tensor) => scan(([a, b]) => [[b, a.add(b).remainder(1000)], null], [x.mul(0), x], null, { length })[0][0],
    );
  const [submit, createBindGroup] = [vi.spyOn(gpu.queue, "submit"), vi.spyOn(gpu, "createBindGroup")];
  // Modulo 1000, the Fibonacci numbers repeat after 1500.
  expect((await fibonacci(6 * 1500 + 10).run(1)).item()).toBe(55);
  expect(submit.mock.calls.length).toBeGreaterThan(1);
  expect(createBindGroup.mock.calls.length).toBeLessThan(10);

  const swaps = device.compile((x: Tensor) => scan(([a, b]) => [[b, a], null], [x, x], null, { length: 2 ** 40 })[0]);
  expect((await swaps.explain(1)).steps.filter(({ backend }) => backend !== "webgpu")).not.toEqual([]);
});

test("ops follow their weights, and those that WebGPU lacks go to the CPU", async () => {
  const { device } = await gpuForTest();
  const source = tensorsOf({ first: wave([32, 32]), second: wave([32, 32], 2) });
  const twice = customOp({
    name: "twice",
    result: (x) => ({ shape: x.shape }),
    compute: (out, x) => out.data.set(x.data.map((value) => 2 * value)),
  });
  await using cpu = await openDevice();
  const [split, whole] = await Promise.all(
    [device, cpu].map(async (each) => {
      const weights = await each.load(source, { onCpu: ({ name }) => name === "first" });
      return each.compile(({ x }) => twice(x.linear(weights.get("first")).tanh().linear(weights.get("second"))).exp());
    }),
  );
  const input = { x: wave([3, 32], 3) };
  const backends = (await split.explain(input)).steps.map(({ backend }) => backend);
  expect(backends).toEqual([cpu.info.backend, "webgpu", "reference", "webgpu"]);
  const [actual, expected] = [await split.run(input), await whole.run(input)];
  for (const [i, value] of actual.data.entries()) expect(value / expected.data[i]).toBeCloseTo(1, 4);
  expect((await split.profile(input)).outputs.data).toEqual(actual.data);
});

test("a bad index fails the run, and applies none of its assignments", async () => {
  const { device } = await gpuForTest();
  const [table, count] = [device.variable(wave([4, 8])), device.variable(0)];
  const program = device.compile(({ rows }: { rows: Tensor }) => {
    count.assign(count.add(1));
    return table.getRows(rows);
  });
  await expect(program.run({ rows: Int32Array.of(1, -7) })).rejects.toEqual(failure("INDEX", /index -7 .* size 4/));
  await program.run({ rows: Int32Array.of(1, 3) });
  expect((await count.read()).item()).toBe(1);
});

test("a lost device rejects runs and reads, and says what to do", async () => {
  const { device, gpu } = await gpuForTest();
  const x = device.variable(Float32Array.of(1, 2));
  await device.evaluate(x.mul(2));
  gpu.destroy();
  const lost = failure("BACKEND", /was lost.*open a new device/);
  await expect(device.evaluate(x.mul(2))).rejects.toEqual(lost);
  await expect(x.read()).rejects.toEqual(lost);
});

test("running out of memory is an error with the size, after which the device works", async () => {
  const { device, gpu } = await gpuForTest();
  expect(() => device.variable({ shape: [2 ** 20, 2 ** 20] })).toThrow(failure("OUT_OF_MEMORY", /4398046511104 bytes/));
  // A driver says so later, through the scope that was pushed first. This machine's memory is not ours to fill.
  const pop = gpu.popErrorScope.bind(gpu);
  const exhaust = () => {
    const refusal = () => pop().then(() => ({ message: "no room" }));
    vi.spyOn(gpu, "popErrorScope")
      .mockImplementationOnce(pop)
      .mockImplementationOnce(pop)
      .mockImplementationOnce(refusal);
  };
  exhaust();
  await expect(device.load(tensorsOf({ w: wave([100]) }))).rejects.toEqual(
    failure("OUT_OF_MEMORY", /400 bytes.*smaller/),
  );
  const program = device.compile(({ x }) => x.mul(2));
  exhaust();
  await expect(program.run({ x: Float32Array.of(1, 2) })).rejects.toMatchObject({ code: "OUT_OF_MEMORY" });
  expect([...(await program.run({ x: Float32Array.of(1, 2) })).data]).toEqual([2, 4]);
});

test("a program recovers from a lack of memory at any step of its first run", async () => {
  const { device, gpu } = await gpuForTest();
  const [push, pop] = [gpu.pushErrorScope.bind(gpu), gpu.popErrorScope.bind(gpu)];
  const open: string[] = [];
  let untilRefusal = -1;
  gpu.pushErrorScope = (scope) => push(open[open.push(scope) - 1] as GPUErrorFilter);
  gpu.popErrorScope = () => {
    const refuses = open.pop() === "out-of-memory" && untilRefusal-- === 0;
    return pop().then((error) => (refuses ? { message: "no room" } : error));
  };
  // Each has a shader of its own. The arena, the shader, its parameters, the error record and the run can each fail.
  for (const [step, op] of (["abs", "neg", "floor", "ceil", "trunc"] as const).entries()) {
    const x = new Float32Array(100 * (step + 1)).fill(3);
    const program = device.compile(({ x }) => x[op]());
    untilRefusal = step;
    await expect(program.run({ x }), op).rejects.toMatchObject({ code: "OUT_OF_MEMORY" });
    expect(Math.abs((await program.run({ x })).data[0])).toBe(3);
  }
});

test.each(["mapAsync", "getMappedRange"] as const)("a host with no room in %s is out of memory", async (call) => {
  const { device, gpu } = await gpuForTest();
  const x = device.variable(Float32Array.of(1, 2));
  const create = gpu.createBuffer.bind(gpu);
  const refusals = {
    mapAsync: () => Promise.reject(new RangeError()),
    getMappedRange: () => new ArrayBuffer(-1),
  };
  vi.spyOn(gpu, "createBuffer").mockImplementationOnce((what) =>
    Object.defineProperty(create(what), call, { value: refusals[call] }),
  );
  await expect(x.read()).rejects.toEqual(failure("OUT_OF_MEMORY", /8 bytes/));
  expect([...(await x.read()).data]).toEqual([1, 2]);
});

test("a tensor that lies across pages is read without straying outside them", async () => {
  const { device } = await gpuForTest(LEAST);
  const x = wave([LEAST.pageBytes / 4 + 100]);
  expect((await device.evaluate(device.variable(x).neg())).data).toEqual(x.data.map((value) => -value));
});

test("the largest codebook is not an array in the shader, where it would pass WGSL's limit of 2,047 items", async () => {
  const { device, gpu } = await gpuForTest();
  const create = vi.spyOn(gpu, "createShaderModule");
  vi.spyOn(gpu, "createComputePipelineAsync").mockRejectedValue(new Error("not compiled"));
  const decoded = device.variable({ shape: [1, 256], dtype: "iq1_s" }).to("f32");
  await expect(device.evaluate(decoded)).rejects.toThrow("not compiled");
  const lists = create.mock.calls[0][0].code.split(/[()]/);
  expect(Math.max(...lists.map((list) => list.split(",").length))).toBeLessThanOrEqual(2047);
});

test("without an adapter, opening rejects and compat gives null", async () => {
  vi.stubGlobal("navigator", { gpu: { requestAdapter: async () => null } });
  g.ggml_log_set(() => {}, null);
  onTestFinished(() => void vi.unstubAllGlobals());
  await expect(openDevice({ backend: "webgpu" })).rejects.toEqual(failure("UNSUPPORTED", /wasm.*no adapter.*driver/));
  expect(await g.ggml_backend_init_by_name("webgpu")).toBeNull();
});

test.each(["await device.dispose();", ""])("the process ends by itself after a run: %s", (ending) => {
  const code = `const device = await (await import("ggml-ts")).openDevice({ backend: "webgpu" });
    console.log((await device.evaluate(device.variable(2).mul(3))).item()); ${ending}`;
  const { status, stdout } = spawnSync(process.execPath, ["--input-type=module", "-e", code], { timeout: 120_000 });
  expect([status, String(stdout)]).toEqual([0, "6\n"]);
});

test("compat's scheduler sends each op to its weights, and sees them change", async () => {
  const [gpu, cpu] = [await g.ggml_backend_init_by_name("webgpu"), g.ggml_backend_cpu_init()];
  const context = () => g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: true });
  const set = (tensor: g.GgmlTensor, ...values: number[]) =>
    g.ggml_backend_tensor_set(tensor, Float32Array.from(values), 0, 4 * values.length);
  const [first, second] = [cpu, gpu].map((backend) => {
    const ctx = context();
    const weight = g.ggml_new_tensor_2d(ctx, g.GGML_TYPE_F32, 2, 2);
    g.ggml_backend_buffer_set_usage(
      g.ggml_backend_alloc_ctx_tensors(ctx, backend),
      g.GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
    );
    set(weight, 1, 2, 3, 4);
    return weight;
  });
  const ctx = context();
  const x = g.ggml_new_tensor_1d(ctx, g.GGML_TYPE_F32, 2);
  g.ggml_set_input(x);
  const hidden = g.ggml_mul_mat(ctx, first, x);
  const y = g.ggml_mul_mat(ctx, second, hidden);
  const graph = g.ggml_new_graph(ctx);
  g.ggml_build_forward_expand(graph, y);
  const sched = g.ggml_backend_sched_new([gpu, cpu], null, 2, 0, false, false);
  g.ggml_backend_sched_alloc_graph(sched, graph);
  expect([hidden, y].map((node) => g.ggml_backend_sched_get_tensor_backend(sched, node))).toEqual([cpu, gpu]);
  const compute = async () => {
    set(x, 1, 1);
    expect(await g.ggml_backend_sched_graph_compute(sched, graph)).toBe(g.GGML_STATUS_SUCCESS);
    return [...g.ggml_get_data_f32(y)];
  };
  expect([await compute(), await compute()]).toEqual([
    [17, 37],
    [17, 37],
  ]);
  set(second, 1, 0, 0, 1);
  expect(await compute()).toEqual([3, 7]);
  g.ggml_backend_sched_free(sched);
  for (const backend of [gpu, cpu]) g.ggml_backend_free(backend);
});
