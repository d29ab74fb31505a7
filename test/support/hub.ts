import { GgmlError, openModelFolder } from "ggml-ts/gguf";

export const SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";

/** Some mirrors of the hub serve only a few models. */
export async function isOnHub(model: string): Promise<boolean> {
  try {
    await (await openModelFolder(model)).json("config.json");
    return true;
  } catch (error) {
    if (error instanceof GgmlError && ["NOT_FOUND", "NETWORK"].includes(error.code)) return false;
    throw error;
  }
}
