// The two reasons for which .ci/run lets a test skip. Any other skip fails the run.
import { GgmlError, openModelFolder } from "ggml-ts/gguf";
import type { TestContext } from "vitest";
import { wasRefused } from "./tools.js";

type Skipping = Pick<TestContext, "skip">;

export function needsHardware({ skip }: Skipping, isPresent: boolean, hardware: string): void {
  skip(!isPresent, `absent hardware: ${hardware}`);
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
