// The two reasons for which .ci/run lets a test skip. Any other skip fails the run.
import { GgmlError, openModelFolder } from "ggml-ts/gguf";
import type { TestContext } from "vitest";

type Skipping = Pick<TestContext, "skip">;

export function needsHardware({ skip }: Skipping, isPresent: boolean, hardware: string): void {
  skip(!isPresent, `absent hardware: ${hardware}`);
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
