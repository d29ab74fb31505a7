import { chmodSync, cpSync, linkSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openGguf, openModelFolder, openSafetensors } from "ggml-ts/gguf";
import { openRecording } from "ggml-ts/models";
import { expect, test } from "vitest";
import { speechFixture } from "../models/speech-support.js";
import { fixture as modelFixture } from "../models/support.js";
import { expectError, fixture, scratchFolder } from "./support.js";

async function reading(opening: ReturnType<typeof openSafetensors | typeof openGguf>): Promise<() => Promise<unknown>> {
  const file = await opening;
  return () => file.read(file.tensors[0].name);
}

const FORMATS: [string, string, (path: string) => Promise<() => Promise<unknown>>][] = [
  ["GGUF", fixture("sample.gguf"), (path) => reading(openGguf(path))],
  ["safetensors", join(modelFixture("gpt2"), "model.safetensors"), (path) => reading(openSafetensors(path))],
  ["WAV", speechFixture("sounds/python.wav"), async (path) => (await openRecording(path)).read],
];

test.each(FORMATS)("an open %s file that is written over fails, even at the same size", async (_, original, open) => {
  const path = join(scratchFolder(), "file");
  cpSync(original, path);
  const read = await open(path);
  writeFileSync(path, readFileSync(original).reverse());
  await expectError(read, "IO", /has been written to or touched since it was opened/);
});

test.each(FORMATS)("an open %s file may be linked, renamed and replaced", async (_, original, open) => {
  const path = join(scratchFolder(), "file");
  cpSync(original, path);
  const read = await open(path);
  const before = await read();
  chmodSync(path, 0o600);
  linkSync(path, `${path}.link`);
  renameSync(path, `${path}.old`);
  writeFileSync(path, "other");
  rmSync(`${path}.old`);
  expect(await read()).toEqual(before);
});

test("a folder's text files may be in UTF-16", async () => {
  const path = scratchFolder();
  writeFileSync(join(path, "config.json"), '\ufeff{"é": 1}', "utf16le");
  const folder = await openModelFolder(path);
  expect([await folder.json("config.json"), await folder.text("config.json")]).toEqual([{ é: 1 }, '{"é": 1}']);
});
