// Trains a character-level language model on a text file, and samples from it. docs/layers.md describes it.
import { isUtf8 } from "node:buffer";
import { readFile } from "node:fs/promises";
import { parseArgs } from "node:util";
import { crossEntropy, openDevice, rand, randomState } from "ggml-ts";
import { adamW, cosineDecay, dataset, fit, layers, splitDataset } from "ggml-ts/train";

const USAGE = "usage: node examples/char-lm.mjs TEXT_FILE [--epochs 10]";
const CONTEXT = 32; // Characters in a training window
const WIDTH = 128;
const MIN_LENGTH = 10 * CONTEXT; // Enough to hold a tenth of the windows out
const TEMPERATURE = 0.7;
const SAMPLE_LENGTH = 400;

/** A file's characters, with "\n" for every kind of line ending, and no trailing white space. */
async function readCharacters(path) {
  const bytes = await readFile(path);
  if (!isUtf8(bytes) || bytes.includes(0))
    throw new Error(`${path} is not text in UTF-8, or has a NUL byte; save it as plain UTF-8`);
  const text = new TextDecoder().decode(bytes).normalize().trimEnd();
  const lines = text.split(/\r\n?|\n/).map((line) => line.trimEnd());
  return [...lines.join("\n")];
}

/** Cuts the ids into windows. The target at each position is the next id. */
function windowsOf(ids) {
  const shape = [Math.floor((ids.length - 1) / CONTEXT), CONTEXT];
  const from = (start) => ({ data: ids.subarray(start, start + shape[0] * CONTEXT), shape });
  return dataset({ inputs: from(0), targets: from(1) });
}

function createModel(device, vocabularySize) {
  const nn = layers(device, { seed: 1 });
  const embedding = nn.embedding(vocabularySize, WIDTH);
  const gru = nn.gru(WIDTH, WIDTH);
  const head = nn.linear(WIDTH, vocabularySize);

  /** The logits of the character after each id, and the state from which the text goes on. */
  function predict(ids, initial) {
    const { output, final } = gru.forwardWithState(embedding.forward(ids), { initial });
    return { logits: head.forward(output), final };
  }
  return {
    parameters: { embedding: embedding.parameters, gru: gru.parameters, head: head.parameters },
    loss: ({ inputs, targets }) => crossEntropy(predict(inputs).logits, targets),
    predict,
  };
}

/** Draws ids one at a time, starting after `first`. */
async function sample(device, model, first) {
  const random = randomState(device, 1);
  const hidden = device.variable({ shape: [1, WIDTH] });
  const next = device.compile(({ id }) => {
    const { logits, final } = model.predict(id, { hidden });
    hidden.assign(final.hidden);
    // The Gumbel-max trick: with this noise added, the largest logit is a draw from their softmax.
    const noise = rand(random, logits.shape).log().neg().log().neg();
    return logits.div(TEMPERATURE).add(noise).argmax();
  });
  const ids = [first];
  while (ids.length < SAMPLE_LENGTH) ids.push((await next.run({ id: Int32Array.from(ids.slice(-1)) })).item());
  return ids;
}

async function main() {
  const { values, positionals } = parseArgs({
    options: { epochs: { type: "string", default: "10" } },
    allowPositionals: true,
  });
  if (positionals.length !== 1 || !/^\d+$/.test(values.epochs)) throw new Error(USAGE);
  const [path] = positionals;
  const characters = await readCharacters(path);
  if (characters.length <= MIN_LENGTH)
    throw new Error(`${path} is too short: it has ${characters.length} characters, and needs over ${MIN_LENGTH}`);

  // Each character gets the next id where it first appears.
  const idOf = new Map();
  for (const character of characters) if (!idOf.has(character)) idOf.set(character, idOf.size);
  const ids = Int32Array.from(characters, (character) => idOf.get(character));
  const vocabulary = [...idOf.keys()];
  const { training, validation } = splitDataset(windowsOf(ids), 0.1);
  console.log(`${ids.length} characters, ${vocabulary.length} distinct`);

  const device = await openDevice();
  const model = createModel(device, vocabulary.length);
  await fit(model, training, {
    optimizer: adamW(model.parameters),
    schedule: cosineDecay(0.01),
    epochs: Number(values.epochs),
    validation,
    onEpoch: ({ epoch, validation }) =>
      console.log(`epoch ${epoch}: validation loss ${validation?.loss.mean.toFixed(3)}`),
  });

  const drawn = await sample(device, model, ids[0]);
  console.log(`\n${drawn.map((id) => vocabulary[id]).join("")}`);
  await device.dispose();
}

await main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
