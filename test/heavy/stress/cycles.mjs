// node --expose-gc cycles.mjs SCENARIO BACKEND COUNT: repeats something, checks each result, and prints the footprints.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { setTimeout as pause } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { openDevice } from "ggml-ts";
import { convertTensors, ggufBytes, openGguf, openSafetensors, tensorsOf } from "ggml-ts/gguf";
import * as g from "../../../dist/compat/index.js";
import { loadModel } from "../../../dist/models/index.js";
import { footprint, watch } from "./footprint.mjs";
import { checkValues, filled, problem, solve } from "./problems.mjs";

const [scenario, backend] = process.argv.slice(2);
const count = Number(process.argv[4]);
const fixture = (path) => fileURLToPath(new URL(`../../fixtures/${path}`, import.meta.url));
const open = () => openDevice({ backend, threads: 2 });

const scenarios = {
  async devices() {
    let kernels = 0;
    const footprints = await watch(count, async (index) => {
      const device = await open();
      // Memory that was never written would not show if it leaked.
      device.variable(filled(2 ** 16));
      await solve(device, index);
      kernels = device.stats.kernels;
      await device.dispose();
    });
    return { footprints, kernels };
  },

  /** One program on one device, which sees each shape once. */
  async shapes() {
    const device = await open();
    const shapes = new Set();
    let current;
    const program = device.compile(({ x, weight }) => current.build(x, weight));
    const footprints = await watch(count, async (index) => {
      current = problem(index);
      shapes.add(current.input.shape[0] * 1000 + current.input.shape[1]);
      current.check(await program.run({ x: current.input, weight: current.weight }));
    });
    return { footprints, shapes: shapes.size, ...device.stats };
  },

  /** The device stays, and all else comes and goes. Sessions and streams are left for their model to free. */
  async models() {
    const device = await open();
    const names = ["llama-3", "qwen3", "gpt2"];
    const footprints = await watch(count, async (index) => {
      const folder = fixture(`models/${names[index % names.length]}`);
      const { prompt, greedy } = JSON.parse(readFileSync(`${folder}/expected.json`, "utf8"));
      const model = await loadModel(device, folder, { type: "f32" });
      const session = model.createSession({ contextLength: model.maxContextLength - (index % 32) });
      const tokens = [];
      for await (const { token } of session.generate(prompt, { temperature: 0, maxTokens: 4 })) tokens.push(token);
      assert.deepEqual(tokens, greedy.slice(0, 4));
      await model.generate(prompt)[Symbol.asyncIterator]().next();
      await model.dispose();
      assert.equal(device.stats.variableBytes, 0);
    });
    return { footprints };
  },

  /** Of each three files, one is closed, one is forgotten, and one is refused. */
  async files() {
    const [gguf, safetensors] = [fixture("formats/sample.gguf"), fixture("formats/sample.safetensors")];
    const kinds = [
      [openGguf, gguf, safetensors],
      [openSafetensors, safetensors, gguf],
    ];
    const footprints = await watch(count, async (index) => {
      const [openFile, path, other] = kinds[index % kinds.length];
      const [closed, forgotten, inMemory] = await Promise.all(
        [path, path, readFileSync(path)].map((from) => openFile(from)),
      );
      const [{ name }] = closed.tensors;
      const expected = await inMemory.read(name);
      assert.deepEqual([await closed.read(name), await forgotten.read(name)], [expected, expected]);
      await closed.close();
      await assert.rejects(openFile(other), { code: "FORMAT" });
    });
    return { footprints };
  },

  /** q8_0 is encoded by kernels, and q5_k by workers that end after a second without work. */
  async quantising() {
    const source = tensorsOf({ weight: filled(128, 256) });
    // With importance, the scalar encoder's workers do the job, and without it the kernels.
    const importanceFor = (dtype) => () => (dtype === "q5_k" ? new Float32Array(256).fill(1) : undefined);
    const encode = (dtype, threads) =>
      ggufBytes({ tensors: convertTensors(source, () => dtype, { threads, importance: importanceFor(dtype) }) });
    const types = ["q8_0", "q5_k"];
    const expected = await Promise.all(types.map((dtype) => encode(dtype, 1)));
    const turn = async (index) => assert.deepEqual(await encode(types[index % 2], 2), expected[index % 2]);
    const footprints = await watch(count, turn);
    await pause(1500);
    return { footprints, rested: await footprint() };
  },

  /** Contexts that hold their own data take turns with those whose tensors a scheduler places. */
  async compat() {
    const footprints = await watch(count, (index) => {
      const [length, isScheduled] = [2 ** 14 + index, index % 2 === 1];
      const cpu = g.ggml_backend_init_by_name(backend, null);
      const sched = g.ggml_backend_sched_new([cpu], null, 1, g.GGML_DEFAULT_GRAPH_SIZE, false, true);
      const ctx = g.ggml_init({ no_alloc: isScheduled });
      const x = g.ggml_new_tensor_1d(ctx, g.GGML_TYPE_F32, length);
      const result = g.ggml_scale(ctx, g.ggml_abs(ctx, x), index);
      const graph = g.ggml_new_graph(ctx);
      g.ggml_build_forward_expand(graph, result);
      if (isScheduled) g.ggml_backend_sched_alloc_graph(sched, graph);
      const [{ data: input }, data] = [filled(length), new Float32Array(length)];
      g.ggml_backend_tensor_set(x, input, 0, input.byteLength);
      if (isScheduled) g.ggml_backend_sched_graph_compute(sched, graph);
      else g.ggml_graph_compute_with_ctx(ctx, graph, 2);
      g.ggml_backend_tensor_get(result, data, 0, data.byteLength);
      checkValues(
        `context ${index}`,
        data,
        input.map((value) => index * Math.abs(value)),
      );
      g.ggml_free(ctx);
      g.ggml_backend_sched_free(sched);
      g.ggml_backend_free(cpu);
    });
    return { footprints };
  },
};

console.log(JSON.stringify(await scenarios[scenario]()));
