import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import {
  convertTensors,
  openGguf,
  type QuantizeOptions,
  type QuantizeType,
  quantizeGguf,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { command } from "../cli/support.js";
import { bytesIn, expectError } from "../formats/support.js";
import { datImatrix, floatsIn, noise, transformer, weightedError, writeModel } from "./made-up-models.js";

async function quantize(path: string, type: QuantizeType, options: QuantizeOptions = {}) {
  const warnings: string[] = [];
  const output = `${path}.${type}`;
  const report = await quantizeGguf(path, output, type, { ...options, onWarning: (text) => warnings.push(text) });
  const file = await openGguf(readFileSync(output));
  expect(report.tensors).toMatchObject([...file.tensors]);
  const types = Object.fromEntries(file.tensors.map(({ name, dtype }) => [name.replace(".weight", ""), dtype]));
  return { output, report, warnings, file, types };
}

const MATRIX = { shapes: { "a.weight": [4, 256] } };

describe("choosing types", () => {
  test("q4_k_m gives more bits to the output, and to values and down projections in some layers", async () => {
    const { types, file, warnings } = await quantize(await writeModel(transformer({ layers: 8, rows: 2 })), "q4_k_m");
    const favoured = [0, 3, 6, 7].flatMap((layer) => [`blk.${layer}.attn_v`, `blk.${layer}.ffn_down`]);
    expect(Object.keys(types).filter((name) => types[name] === "q6_k")).toEqual(["output", ...favoured]);
    expect(types).toMatchObject({ token_embd: "q4_k", "blk.1.attn_v": "q4_k", output_norm: "f32" });
    expect(file.metadata.entry("general.file_type")).toMatchObject({ type: "u32", value: 15 });
    expect(file.metadata.entry("general.quantization_version")).toMatchObject({ type: "u32", value: 2 });
    expect(file.metadata.get("llama.block_count")).toBe(8);
    expect(warnings).toEqual([]);
  });

  test.for(["q2_0", "tq1_0", "tq2_0"] as const)("%s keeps an untied embedding in q4_k", async (type) => {
    const { types } = await quantize(await writeModel(transformer({ layers: 1, rows: 2 })), type);
    expect(types).toMatchObject({ token_embd: "q4_k", output: "q6_k", "blk.0.ffn_up": type });
  });

  test("mxfp4_moe knows experts by their name, and leaves elementwise weights alone", async () => {
    const names = ["blk.0.ffn_up_exps", "blk.0.attn_k_b", "blk.0.engram_gate"];
    const shapes = Object.fromEntries(names.map((name) => [`${name}.weight`, [2, 2, 32]]));
    const { types } = await quantize(await writeModel({ shapes }), "mxfp4_moe");
    expect(names.map((name) => types[name])).toEqual(["mxfp4", "q8_0", "f32"]);
  });

  test("a tied embedding counts as the output, unless the mix is pure", async () => {
    const path = await writeModel(transformer({ architecture: "gpt2", layers: 1, tied: true, rows: 2 }));
    expect((await quantize(path, "q4_0")).types).toMatchObject({ token_embd: "q6_k", position_embd: "f32" });
    const { types } = await quantize(path, "q4_k", { pure: true });
    expect(new Set(Object.values(types))).toEqual(new Set(["q4_k", "f32"]));
  });

  test("rows that are not whole blocks are refused by the encoder, and fall back in a model", async () => {
    const shapes = { "a.weight": [4, 4544], "b.weight": [32, 3, 14, 14], "c.weight": [3, 256] };
    const path = await writeModel({ shapes });
    const source = await openGguf(readFileSync(path));
    const only = (wanted: string) => convertTensors(source, ({ name }) => (name === wanted ? "q4_k" : undefined));
    await expectError(() => only("a.weight"), "SHAPE", /multiple of 256.*\[4, 4544\]/);
    await expectError(() => only("b.weight"), "SHAPE", /multiple of 256.*\[32, 3, 14, 14\]/);
    expect(await bytesIn(only("c.weight"), "c.weight")).toHaveLength(432);

    const { report, warnings } = await quantize(path, "q4_k");
    expect(report.tensors.map(({ dtype, fallbackFrom, outputBytes }) => [dtype, fallbackFrom, outputBytes])).toEqual([
      ["q5_0", "q4_k", 4 * 142 * 22],
      ["f16", "q4_k", 32 * 3 * 14 * 14 * 2],
      ["q4_k", undefined, 432],
    ]);
    expect(warnings).toEqual([
      'the rows of "a.weight" are not whole blocks of q4_k, so they fall back to q5_0',
      'the rows of "b.weight" are not whole blocks of q4_k, so they fall back to f16',
    ]);
  });

  test("with no tensor called a weight, every matrix of floats is one", async () => {
    const path = await writeModel({ shapes: {} });
    expect((await quantize(path, "q8_0")).warnings).toEqual([expect.stringMatching(/no weight matrices/)]);
    const tensors = tensorsOf({
      w: { data: noise(64, 0), shape: [2, 32] },
      row: { data: noise(32, 1), shape: [1, 32] },
      ids: { data: new Int32Array(64), shape: [2, 32] },
      empty: { data: new Float32Array(), shape: [2, 0] },
    });
    await writeGguf(path, { tensors });
    expect((await quantize(path, "q8_0")).types).toEqual({ w: "q8_0", row: "f32", ids: "i32", empty: "q8_0" });
  });

  test("a misspelt option is refused", async () => {
    const options = { iMatrix: "a.dat" } as QuantizeOptions;
    await expectError(quantizeGguf("in.gguf", "out.gguf", "q4_0", options), "ARGUMENT", /no option "iMatrix"/);
  });

  test("an unknown or integer type is refused with the list of types", async () => {
    for (const type of ["q4_k_xl", "i8", "constructor"]) {
      await expectError(quantizeGguf("in.gguf", "out.gguf", type as QuantizeType), "DTYPE", /the types are .*q4_k_m/);
    }
  });
});

describe("the report and the file", () => {
  test("the error is exact for a small tensor, and close for a sampled one", async () => {
    const path = await writeModel({ shapes: { "small.weight": [300, 96], "large.weight": [2100, 1056] } });
    const { output, report } = await quantize(path, "bf16");
    const errors = [];
    for (const { name } of report.tensors) {
      const [before, after] = [await floatsIn(path, name), await floatsIn(output, name)];
      errors.push(
        Math.sqrt(
          weightedError(before, after, [1]) /
            weightedError(
              before,
              before.map(() => 0),
              [1],
            ),
        ),
      );
    }
    expect(report.tensors[0].error / errors[0]).toBeCloseTo(1, 9);
    expect(report.tensors[1].error / errors[1]).toBeCloseTo(1, 2);
    expect(report.error / errors[1]).toBeCloseTo(1, 2);
    expect(report).toMatchObject({ inputBytes: 4 * 2246400, outputBytes: 2 * 2246400 });
  });

  test("the output may be the input, and requantising is warned of", async () => {
    const path = await writeModel(MATRIX);
    const { output } = await quantize(path, "q8_0");
    await quantizeGguf(path, path, "Q8_0");
    expect(readFileSync(path)).toEqual(readFileSync(output));
    expect((await quantize(path, "q8_0")).warnings).toEqual([]);
    expect((await quantize(path, "q4_0")).warnings).toEqual([expect.stringMatching(/^requantising "a.weight"/)]);
  });

  test("a bad value or an abort leaves the old file and nothing else", async () => {
    const path = await writeModel(MATRIX, (_, data) => data.fill(Number.NaN, 700, 701));
    const before = readFileSync(path);
    await expectError(quantizeGguf(path, path, "q4_0"), "ARGUMENT", /"a.weight".*NaN at index 700/);
    const stop = new AbortController();
    await expectError(
      quantizeGguf(path, path, "f16", { signal: stop.signal, onProgress: () => stop.abort() }),
      "ABORTED",
      /./,
    );
    expect(readFileSync(path)).toEqual(before);
    expect(readdirSync(dirname(path))).toEqual(["model.gguf"]);
  });
});

describe("importance", () => {
  const stress = (phase: number) => Array.from({ length: 256 }, (_, column) => (column % 8 === phase ? 100 : 0.01));

  test("each expert is fitted to its own columns", async () => {
    const path = await writeModel({ shapes: { "e.weight": [2, 8, 256] } });
    const imatrix = datImatrix({ "e.weight": [...stress(0), ...stress(1)] });
    const { output, file } = await quantize(path, "q4_k", { imatrix });
    const [before, after] = [await floatsIn(path, "e.weight"), await floatsIn(output, "e.weight")];
    for (const expert of [0, 1]) {
      const [a, b] = [before, after].map((values) => values.subarray(2048 * expert, 2048 * (expert + 1)));
      expect(weightedError(a, b, stress(expert))).toBeLessThan(0.5 * weightedError(a, b, stress(1 - expert)));
    }
    expect(file.metadata.get("quantize.imatrix.entries_count")).toBe(1);
    expect((await quantize(output, "f16")).file.metadata.has("quantize.imatrix.entries_count")).toBe(false);
  });

  test("a missing or misshapen entry is an error where it matters, and a warning elsewhere", async () => {
    const path = await writeModel(MATRIX);
    const imatrix = datImatrix({ "b.weight": stress(0) });
    await expectError(quantize(path, "iq2_xxs"), "ARGUMENT", /"a.weight" needs an importance.*none was given/);
    await expectError(quantize(path, "iq2_xxs", { imatrix }), "ARGUMENT", /"a.weight" needs.*has no entry for it/);
    const short = { imatrix: datImatrix({ "a.weight": [1, 2] }) };
    await expectError(quantize(path, "q4_k", short), "SHAPE", /2 values for "a.weight".*\[4, 256\] needs 256/);
    expect(readdirSync(dirname(path))).toEqual(["model.gguf"]);
    expect((await quantize(path, "q4_k", { imatrix })).warnings).toEqual([expect.stringMatching(/no entry for "a.w/)]);
    expect((await quantize(path, "iq3_xxs")).warnings).toEqual([expect.stringMatching(/without an importance matrix/)]);
  });

  test("an embedding, which is never measured, can still take a type that needs importance", async () => {
    const path = await writeModel({ shapes: { "token_embd.weight": [2, 256] } });
    const { types, report } = await quantize(path, "iq2_xxs", { pure: true, imatrix: datImatrix({ other: [1] }) });
    expect(types).toEqual({ token_embd: "iq2_xxs" });
    expect(report.error).toBeLessThan(0.5);
  });
});

test("the command prints a table, escapes names, and fails in one line", async () => {
  const path = await writeModel({ shapes: { "output.weight": [4, 256], "\x1b[2J.weight": [4, 96] } });
  writeFileSync(`${path}.dat`, datImatrix({ "\x1b[2J.weight": new Float32Array(96).fill(1) }));
  const out = `${path}.out`;
  const done = await command(["quantize", path, out, "Q4_K_M", "--pure", "--imatrix", `${path}.dat`, "-t", "1"]);
  expect(done.stdout).toMatch(/^output.weight +\[4, 256\] +f32 -> q4_k +0.00 MB +\d\.\d\d%$/m);
  expect(done.stdout).toMatch(/^\\x1b\[2J.weight .* f32 -> q5_0 .* fallback from q4_k$/m);
  expect(done.stdout).toMatch(/4\.77 bits a weight, RMS error \d\.\d\d%\n$/);
  expect(done).toMatchObject({ status: 0, stderr: expect.stringMatching(/^ggml-ts: warning: the rows of .*q5_0\n$/) });
  const failed = await command(["quantize", path, out, "q4_0", "--imatrix", `${path}.absent`]);
  expect(failed).toEqual({ status: 1, stdout: "", stderr: expect.stringMatching(/^ggml-ts: .*absent.*\n$/) });
});
