import { execFile } from "node:child_process";
import { writeFileSync } from "node:fs";
import { promisify } from "node:util";
import { openGguf, quantizeGguf } from "ggml-ts/gguf";
import { beforeEach, describe, expect, test } from "vitest";
import { readImatrix } from "../../src/formats/imatrix.js";
import { parseMix, typeForWeight, withFallback } from "../../src/quantize/mixes.js";
import { classifyWeights } from "../../src/quantize/roles.js";
import {
  type Design,
  datImatrix,
  floatsIn,
  transformer,
  weightedError,
  writeModel,
} from "../quantize/made-up-models.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath } from "../support/tools.js";

async function llama(program: string, ...args: string[]): Promise<string> {
  return (await promisify(execFile)(llamaCppPath(`llama-${program}`), args, { maxBuffer: 2 ** 26 })).stderr;
}

const USUAL = "q4_0 q8_0 q2_k q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m q5_k_s q5_k_m q6_k iq4_xs iq3_xxs iq3_m iq2_s";
const OTHERS =
  "q1_0 q4_1 q5_0 q5_1 q2_k_s iq1_s iq1_m iq2_xxs iq2_xs iq2_m iq3_xs iq3_s iq4_nl tq1_0 tq2_0 mxfp4_moe bf16";
const BY_IMATRIX = "q4_0 q5_0 iq3_xxs iq4_nl iq4_xs";

const CASES: [name: string, design: Design, mixes: string, hasImatrix?: boolean][] = [
  ["Llama", { layers: 17 }, `${USUAL} ${OTHERS}`],
  ["Llama, with an importance matrix", { layers: 17 }, BY_IMATRIX, true],
  ["Llama, tied, with grouped attention", { layers: 12, keyHeads: 1, tied: true }, `${USUAL} q2_k_s iq3_s`],
  ["Llama, with rows of 576", { layers: 9, width: 576, tied: true }, USUAL],
  ["Llama, with 80 layers", { layers: 80, keyHeads: 2 }, "q2_k q2_k_s q3_k_s q4_k_m iq3_m iq3_xxs iq3_s iq4_xs iq2_s"],
  ["Llama, with 80 layers and one key head", { layers: 80, keyHeads: 1 }, "q2_k_s iq3_xxs iq3_s iq2_s"],
  ["Llama, with 8 experts", { layers: 17, experts: 8 }, `${USUAL} mxfp4_moe iq3_xs`],
  ["Llama, with a shared expert", { layers: 17, experts: 16, sharedExpert: true }, "q4_k_m iq2_s iq1_m mxfp4_moe"],
  ["GPT-2", { architecture: "gpt2", layers: 12, tied: true }, USUAL],
  ["Falcon", { architecture: "falcon", layers: 17 }, "q2_k q3_k_m q3_k_l q4_k_s q4_k_m iq3_m iq2_s"],
];

describe("against llama.cpp", () => {
  beforeEach(needsLlamaCpp);
  test.each(CASES)("%s: each tensor gets llama-quantize's type", async (_, design, mixes, hasImatrix = false) => {
    const path = await writeModel(transformer({ ...design, rows: 2 }));
    const file = await openGguf(path);
    await file.close();
    const weights = classifyWeights(file.tensors, file.metadata);
    writeFileSync(`${path}.dat`, datImatrix({ "blk.0.ffn_up.weight": new Float32Array(256).fill(1) }));
    for (const mix of mixes.split(" ")) {
      const log = await llama("quantize", "--dry-run", ...(hasImatrix ? ["--imatrix", `${path}.dat`] : []), path, mix);
      const lines = log.matchAll(/^\[ *\d+\/ *\d+\] +(\S+) .*?(?:\((\w+)\))?$/gm);
      const theirs = Object.fromEntries([...lines].map(([, name, dtype = "f32"]) => [name, dtype.toLowerCase()]));
      const ours = file.tensors.map(({ name, dtype }) => {
        const weight = weights.get(name);
        return [
          name,
          weight ? withFallback(typeForWeight(parseMix(mix), weight, hasImatrix), weight.rowLength) : dtype,
        ];
      });
      expect.soft(Object.fromEntries(ours), mix).toEqual(theirs);
    }
  });

  test("llama-imatrix's files read alike in both formats, and serve us as well as llama-quantize", async () => {
    // Norm weights that differ widely make some columns far more important than others.
    const path = await writeModel(transformer({ layers: 1, experts: 4 }), (name, data) => {
      if (name.includes("norm")) data.set(data.map((value) => Math.exp(20 * value)));
    });
    writeFileSync(`${path}.txt`, "The quick brown fox jumps over 13 lazy dogs. ".repeat(8));
    const measure = ["-m", path, "-f", `${path}.txt`, "-c", "64", "-t", "1", "--no-ppl"];
    await llama("imatrix", ...measure, "-o", `${path}.imatrix.gguf`);
    await llama("imatrix", ...measure, "-o", `${path}.dat`, "--output-format", "dat");
    const [{ entries }, older] = await Promise.all([readImatrix(`${path}.imatrix.gguf`), readImatrix(`${path}.dat`)]);
    expect(entries.get("blk.0.ffn_up_exps.weight")).toHaveLength(4 * 256);
    expect([...older.entries.keys()].sort()).toEqual([...entries.keys()].sort());
    for (const [name, values] of entries) {
      const ratios = values.map((value, i) => (older.entries.get(name)?.[i] ?? 0) / value);
      expect(Math.max(...ratios.map((ratio) => Math.abs(ratio - 1))), name).toBeLessThan(1e-5);
    }

    await llama("quantize", "--imatrix", `${path}.imatrix.gguf`, path, `${path}.theirs`, "q4_k_m", "1");
    await quantizeGguf(path, `${path}.ours`, "q4_k_m", { imatrix: `${path}.dat` });
    const [ours, theirs] = await Promise.all([openGguf(`${path}.ours`), openGguf(`${path}.theirs`)]);
    await Promise.all([ours.close(), theirs.close()]);
    expect(new Set(ours.tensors)).toEqual(new Set(theirs.tensors));
    for (const key of ["general.file_type", "general.quantization_version", "quantize.imatrix.entries_count"]) {
      expect(ours.metadata.entry(key)).toEqual(theirs.metadata.entry(key));
    }
    for (const [name, importance] of entries) {
      const [original, ...quantised] = await Promise.all(
        ["", ".ours", ".theirs"].map((end) => floatsIn(path + end, name)),
      );
      const matrixLength = original.length / (importance.length / 256);
      const weights = original.map((_, i) => importance[256 * Math.floor(i / matrixLength) + (i % 256)]);
      const [ourError, theirError] = quantised.map((values) => Math.sqrt(weightedError(original, values, weights)));
      expect.soft(ourError, name).toBeLessThanOrEqual(1.02 * theirError);
    }
  });
});
