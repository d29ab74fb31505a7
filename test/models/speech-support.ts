import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { openSafetensors } from "ggml-ts/gguf";
import type { SpeechModel } from "ggml-ts/models";
import type { CtcRecognizer } from "../../src/models/speech/ctc-recognizer.js";

export const speechFixture = (name: string): string =>
  fileURLToPath(new URL(`../fixtures/speech/${name}`, import.meta.url));

/** What test/oracles/speech.py wrote for a model: its JSON, and its tensors by name. */
export async function expectedOf(name: string) {
  const folder = speechFixture(`models/${name}`);
  const expected = JSON.parse(readFileSync(join(folder, "expected.json"), "utf8"));
  const file = await openSafetensors(join(folder, "expected.safetensors"));
  for (const { name } of file.tensors) expected[name] = (await file.read(name)).data;
  await file.close();
  return expected;
}

export async function backendsFor(model: SpeechModel, length: number): Promise<string[]> {
  const { steps } = await (model.recognizer as CtcRecognizer).forward.explain({ samples: new Float32Array(length) });
  return [...new Set(steps.map(({ backend, ops }) => (backend === "reference" ? `reference: ${ops}` : backend)))];
}

/** Plain 16-bit PCM in one channel. */
export function wavHeader(sampleRate: number, length: number): Buffer {
  const header = Buffer.from("RIFF....WAVEfmt \x10\0\0\0\x01\0\x01\0........\x02\0\x10\0data....", "latin1");
  header.writeUInt32LE(36 + 2 * length, 4);
  header.writeUInt32LE(sampleRate, 24);
  header.writeUInt32LE(2 * sampleRate, 28);
  header.writeUInt32LE(2 * length, 40);
  return header;
}
