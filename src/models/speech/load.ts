import { Config } from "../../formats/transformers/config.js";
import type { FileSource, ModelFolder } from "../../gguf.js";
import { type Device, GgmlError } from "../../index.js";
import { checkOptions } from "../checks.js";
import { LOAD_OPTIONS, type LoadNetworkOptions, loadNetwork } from "../network.js";
import { readAlphabet } from "./alphabet.js";
import { type Preprocessing, SpeechModel } from "./model.js";

const PROCESSOR = "processor_config.json";
const PREPROCESSOR = "preprocessor_config.json";

/**
 * Loads a CTC speech recogniser, such as wav2vec2, from a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadSpeechModel(await openDevice(), "hf:facebook/wav2vec2-base-960h");
 */
export async function loadSpeechModel(
  device: Device,
  source: FileSource,
  options: LoadNetworkOptions = {},
): Promise<SpeechModel> {
  options = checkOptions(options, LOAD_OPTIONS);
  const parts = await loadNetwork(device, source, "speech", options, async ({ folder }) => {
    if (folder === undefined) {
      throw new GgmlError("UNSUPPORTED", "speech models have no GGUF layout; load the model's Hugging Face folder");
    }
    // A folder's n-gram language model is ignored: it serves beam search, and decoding here is greedy.
    return { ...(await readPreprocessing(folder)), alphabet: await readAlphabet(folder) };
  });
  try {
    return new SpeechModel(parts);
  } catch (error) {
    await Promise.all(parts.weights.map((weights) => weights.dispose()));
    throw error;
  }
}

async function readPreprocessing(folder: ModelFolder): Promise<Preprocessing> {
  const read = async (name: string): Promise<Config> => new Config(name, await folder.json(name));
  // Since version 5, transformers saves these settings inside the processor's.
  const processor = (await folder.has(PROCESSOR)) ? await read(PROCESSOR) : undefined;
  const config = processor?.has("feature_extractor")
    ? processor.section("feature_extractor")
    : await read(PREPROCESSOR);
  config.choice("feature_extractor_type", ["Wav2Vec2FeatureExtractor"], "Wav2Vec2FeatureExtractor");
  // The settings for padding are ignored, since a recording is never padded.
  config.choice("feature_size", [1], 1);
  return { sampleRate: config.count("sampling_rate", 16_000), normalizes: config.flag("do_normalize", true) };
}
