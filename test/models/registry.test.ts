import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import * as core from "ggml-ts";
import * as blocks from "ggml-ts/blocks";
import * as models from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { codeIn, readPage } from "../docs/pages.js";
import { edited, expectedIn, failure, fixture, largestDifference, logitsFor, temporaryFolder } from "./support.js";

const { loadModel, registerArchitecture, stored } = models;
const source = fileURLToPath(new URL("../../src/", import.meta.url));
const device = await core.openDevice();
afterAll(() => device.dispose());

const families = readdirSync(join(source, "models/architectures")).filter((name) => name !== "index.ts");
const ENTRIES = {
  "../../index.js": ["ggml-ts", core],
  "../architecture.js": ["ggml-ts/models", models],
  "../blocks/index.js": ["ggml-ts/blocks", blocks],
} as const;

test.each(families)("%s imports only what users can, and other families", (name) => {
  const text = readFileSync(join(source, "models/architectures", name), "utf8");
  const imports = [...text.matchAll(/import (type )?\{([^}]*)\} from "(.*)"/g)];
  expect(imports.length).toBeGreaterThan(0);
  for (const [, isType, names, from] of imports.filter(([, , , from]) => !from.startsWith("./"))) {
    expect(Object.keys(ENTRIES)).toContain(from);
    const values = isType ? [] : names.split(",").map((each) => each.trim());
    const [, entry] = ENTRIES[from as keyof typeof ENTRIES];
    for (const value of values.filter((each) => each && !each.startsWith("type "))) expect(entry).toHaveProperty(value);
  }
});

test("a copy of an architecture's file can be registered under a new name", async () => {
  const copy = join(temporaryFolder(), "mine.ts");
  const text = readFileSync(join(source, "models/architectures/qwen.ts"), "utf8");
  writeFileSync(
    copy,
    Object.entries(ENTRIES).reduce((code, [path, [entry]]) => code.replace(path, entry), text),
  );
  const folder = edited("qwen3", { "config.json": { model_type: "mine" } });
  await expect(loadModel(device, folder)).rejects.toEqual(failure("UNSUPPORTED", /"mine" is not known.*"qwen3"/));

  registerArchitecture("mine", { language: (await import(copy)).qwen3 });
  const [model, expected] = [await loadModel(device, folder, { type: "f32" }), await expectedIn(folder)];
  expect(model.architecture).toBe("mine");
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
});

test("an architecture that fails after loading leaves nothing on the device", async () => {
  registerArchitecture("faulty", {
    async language({ load }) {
      const norm = stored.tensor("model.norm.weight", [32]);
      await load({ doubled: stored.computed({ norm }, ({ norm }) => norm.mul(2)) }, { ignore: [/./] });
      throw new Error("mine");
    },
  });
  const { variableBytes } = device.stats;
  await expect(loadModel(device, edited("qwen3", { "config.json": { model_type: "faulty" } }))).rejects.toThrow("mine");
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test("frees what a tensor was computed from, unless that is also declared on its own", async () => {
  const folder = edited("qwen3", { "config.json": { model_type: "computing" } });
  const [norm, other] = ["model.norm", "model.layers.0.input_layernorm"].map((name) =>
    stored.tensor(`${name}.weight`, [32]),
  );
  registerArchitecture("computing", {
    async language({ load }) {
      const { variableBytes } = device.stats;
      const held = await load({ sum: stored.computed([norm, other], ([a, b]) => a.add(b)), norm }, { ignore: [/./] });
      expect(device.stats.variableBytes - variableBytes).toBe(2 * 32 * 4);
      await device.evaluate(held.sum.sub(held.norm));
      throw new Error("checked");
    },
  });
  await expect(loadModel(device, folder)).rejects.toThrow("checked");
});

test("refuses what is not an architecture, and a config with billions of layers", async () => {
  expect(() => registerArchitecture("x", (() => {}) as never)).toThrow(failure("ARGUMENT", /language, embedding/));
  expect(() => registerArchitecture("x", {})).toThrow(failure("ARGUMENT", /a function for/));
  expect(() => registerArchitecture("", {})).toThrow(failure("ARGUMENT", /a name/));
  const endless = edited("qwen3", { "config.json": { num_hidden_layers: 4e9 } });
  await expect(loadModel(device, endless)).rejects.toEqual(failure("FORMAT", /the limit is 4096/));
  await expect(loadModel(device, fixture("qwen3"), { loraScale: -1 })).rejects.toThrow(/loraScale/);
});

test("the manual's architecture loads, decodes as it prefills, and learns", async () => {
  const folder = edited("gpt2", { "config.json": { model_type: "toy", hidden_size: 8, num_hidden_layers: 1 } });
  writeFileSync(join(folder, "toy.ts"), codeIn(readPage("docs/architectures.md"), "ts"));
  await import(join(folder, "toy.ts"));
  const shapes = {
    "embed.weight": [320, 8],
    "layers.0.norm.weight": [8],
    "layers.0.qkv.weight": [24, 8],
    "layers.0.qkv.bias": [24],
  };
  writeFileSync(join(folder, "model.safetensors"), safetensorsOf(shapes));

  const model = await loadModel(device, folder);
  const [whole, stepwise] = [model.createSession(), model.createSession()];
  await stepwise.feed([1, 2]);
  expect(largestDifference(await stepwise.feed([3]), await whole.feed([1, 2, 3]))).toBeLessThan(1e-5);
  const { validations } = await models.finetune(
    model,
    { text: "the cat ".repeat(200) },
    { steps: 10, learningRate: 0.02 },
  );
  expect(validations[1].loss).toBeLessThan(validations[0].loss);
});

function safetensorsOf(shapes: Record<string, number[]>): Buffer {
  let end = 0;
  const entries = Object.entries(shapes).map(([name, shape]) => {
    const start = end;
    end += 4 * shape.reduce((size, extent) => size * extent);
    return [name, { dtype: "F32", shape, data_offsets: [start, end] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const values = Float32Array.from({ length: end / 4 }, (_, i) => Math.sin(i * i) / 2);
  return Buffer.concat([
    Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer),
    header,
    Buffer.from(values.buffer),
  ]);
}
