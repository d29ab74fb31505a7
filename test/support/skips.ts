// The two reasons for which .ci/run lets a test skip. Any other skip fails the run.
import { GgmlError, openModelFolder } from "ggml-ts/gguf";
import type { TestContext } from "vitest";
import { wasRefused } from "./tools.js";

type Skipping = Pick<TestContext, "skip">;

export function needsHardware({ skip }: Skipping, isPresent: boolean, hardware: string): void {
  skip(!isPresent, `absent hardware: ${hardware}`);
}

/** Instructions that Bochs gets wrong, as it also does when they come from GNU as. */
const BOCHS_BUGS = {
  gather: "faults on a gather whose indices are in zmm16 to zmm31",
  vcvtps2ph: "rounds a tie between subnormal f16s away from zero",
};

/** Skips a test that meets such a bug, if this engine is Bochs. */
export function needsCorrect(context: Skipping, engine: { name: string }, instruction: keyof typeof BOCHS_BUGS): void {
  needsHardware(context, engine.name !== "bochs", `AVX-512, since Bochs ${BOCHS_BUGS[instruction]}`);
}

export function needsPackage({ skip }: Skipping, name: string): void {
  skip(wasRefused(name), `refused download: ${name}`);
}

/** For `beforeEach`. */
export function needsLlamaCpp({ skip }: Skipping): void {
  if (!process.env.GGML_TS_LLAMA_CPP) needsPackage({ skip }, "llama.cpp");
}

/** Some mirrors of the hub serve only a few models. */
export async function needsModel({ skip }: Skipping, model: string): Promise<void> {
  try {
    await (await openModelFolder(model)).json("config.json");
  } catch (error) {
    if (!(error instanceof GgmlError && ["NOT_FOUND", "NETWORK"].includes(error.code))) throw error;
    skip(`refused download: ${model}`);
  }
}
