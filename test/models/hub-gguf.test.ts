import { readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, ggufBytes, openGguf, quantizeGguf, writeGgufShards } from "ggml-ts/gguf";
import { loadModel, loadTokenizer } from "ggml-ts/models";
import { afterAll, expect, test, vi } from "vitest";
import { command } from "../cli/support.js";
import { startHub } from "../formats/mock-hub.js";
import { collect, expectedIn, failure, fixture, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());
const { prompt, greedy, text, texts } = await expectedIn(fixture("llama-tied"));
const REPO = "hf:owner/name";
const OTHER = new TextEncoder().encode("{}");

async function converted(): Promise<string> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(fixture("llama-tied"), path, { type: "f32" });
  return path;
}

async function checkLoads(source: string): Promise<void> {
  const model = await loadModel(device, source);
  expect((await collect(model.generate(prompt, { temperature: 0, maxTokens: 16 }))).tokens).toEqual(greedy);
  expect((await loadTokenizer(source)).encode(texts[0].text)).toEqual(texts[0].ids);
}

test("hf: names one GGUF file, from code and in the commands", async () => {
  await startHub({ "f32/m-0.5B.F32.gguf": readFileSync(await converted()), "other.gguf": OTHER });
  const source = `${REPO}/f32/m-0.5B.F32.gguf`;
  await checkLoads(source);
  const { stdout } = await command(["run", source, "-p", prompt, "-n", "16", "--temp", "0"]);
  expect(stdout).toBe(`${text}\n`);
});

test("a repository stands for its only GGUF model, also once the hub is out of reach", async () => {
  const files = { "m.gguf": readFileSync(await converted()), "config.json": OTHER, "mmproj-f16.gguf": OTHER };
  const hub = await startHub(files);
  await checkLoads(REPO);
  hub.override = (response) => response.destroy();
  await checkLoads(REPO);
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  await checkLoads(REPO);
});

test("shards count as one model", async () => {
  const file = await openGguf(await converted());
  const paths = await writeGgufShards(
    join(temporaryFolder(), "m"),
    { metadata: file.metadata, tensors: file },
    { maxTensors: 8 },
  ).finally(() => file.close());
  expect(paths.length).toBeGreaterThan(1);
  await startHub(Object.fromEntries(paths.map((path) => [`f32/${basename(path)}`, readFileSync(path)])));
  await checkLoads(REPO);
});

test.each([
  [["b.gguf", "a.gguf"], "ARGUMENT", /2 GGUF models; write hf:owner\/name\/FILE with one of "a.gguf", "b.gguf"$/],
  [["config.json"], "NOT_FOUND", /has no (model.safetensors|tokenizer.json), .* has no GGUF model$/],
])("a repository of %j is refused without a download", async (names, code, message) => {
  const hub = await startHub(Object.fromEntries(names.map((name) => [name, OTHER])));
  await expect(loadModel(device, REPO)).rejects.toEqual(failure(code, message));
  await expect(loadTokenizer(REPO)).rejects.toEqual(failure(code, message));
  expect(hub.requests.filter(({ server }) => server === "storage")).toEqual([]);
});

test("a listing that is not the hub's is an error", async () => {
  const hub = await startHub({});
  hub.override = (response) => response.end("<html>");
  await expect(openGguf(REPO)).rejects.toEqual(failure("NETWORK", /does not answer as a Hugging Face hub/));
});

test("a repository given as an importance matrix is refused before anything is downloaded", async () => {
  const hub = await startHub({ "m.gguf": OTHER });
  const quantizing = quantizeGguf(REPO, join(temporaryFolder(), "out.gguf"), "q4_0", { imatrix: REPO });
  await expect(quantizing).rejects.toEqual(failure("ARGUMENT", /is a repository.*add the file's name/));
  expect(hub.requests).toEqual([]);
});

const TYPES = ["m-BF16.gguf", "m-F16.gguf", "m.q8_0.gguf", "mmproj-Q4_K_M.gguf", "Q4_K_M/m-Q4_K_M.gguf"];

// The choices are those of find_best_model in llama.cpp's common/download.cpp.
test.each([
  ["", TYPES, "Q4_K_M/m-Q4_K_M.gguf"],
  ["", TYPES.slice(0, 4), "m.q8_0.gguf"],
  ["", ["m-Q2_K.gguf", "m-Q6_K.gguf"], "m-Q2_K.gguf"],
  ["", ["m_Q2_K.gguf", "m_Q4_K_M.gguf"], "m_Q4_K_M.gguf"],
  ["", ["m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"], "m-MTP-Q8_0.gguf"],
  [":Q8_0", TYPES, "m.q8_0.gguf"],
  [":f16@main", TYPES, "m-F16.gguf"],
  ["@main:BF16", TYPES, "m-BF16.gguf"],
  [":Q4_K", ["m-Q4_K_S.gguf", "mtp-m-Q4_K.gguf", "n-Q4_K.gguf"], "n-Q4_K.gguf"],
])("the repository with %j picks from %j, also offline", async (suffix, names, wanted) => {
  const files = await Promise.all(names.map(async (name) => [name, await ggufBytes({ metadata: { name } })]));
  await startHub(Object.fromEntries(files));
  for (const offline of ["0", "1"]) {
    vi.stubEnv("HF_HUB_OFFLINE", offline);
    const file = await openGguf(REPO + suffix);
    expect(file.metadata.get("name")).toBe(wanted);
    await file.close();
  }
});

test("a type names a GGUF model even beside safetensors, and a missing one lists the others", async () => {
  await startHub({
    "m-F32.gguf": readFileSync(await converted()),
    "model.safetensors": OTHER,
    "tokenizer.json": OTHER,
  });
  await checkLoads(`${REPO}:F32`);
  await expect(loadModel(device, `${REPO}:Q8_0`)).rejects.toEqual(
    failure("NOT_FOUND", /no Q8_0 model, only "m-F32.gguf"/),
  );
});

test("a stale token does not keep a public model away, and is named for any other", async () => {
  const hub = await startHub({ "m.gguf": readFileSync(await converted()) });
  hub.refusesTokens = true;
  vi.stubEnv("HF_TOKEN", "test_stale");
  await checkLoads(REPO);
  await expect(loadModel(device, "hf:owner/private")).rejects.toEqual(failure("NETWORK", /token is invalid/));
});
