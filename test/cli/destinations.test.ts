import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { convertToGguf, openGguf, quantizeGguf, tensorsOf, writeGguf, writeGgufShards } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { startHub } from "../formats/mock-hub.js";
import { BUILT, expectError, scratchFolder } from "../formats/support.js";
import { fixture } from "../models/support.js";
import { command, MAIN } from "./support.js";

const ADAPTER = { "general.type": "adapter", "adapter.type": "lora" };
const tensors = tensorsOf({
  a: { data: new Float32Array(64), shape: [2, 32] },
  b: { data: new Float32Array(2), shape: [2] },
});

/** A folder with a file of each kind. */
async function workspace(): Promise<string> {
  const folder = scratchFolder();
  const at = (name: string): string => join(folder, name);
  fs.cpSync(fixture("llama-tied"), at("hf"), { recursive: true });
  await convertToGguf(at("hf"), at("m.gguf"));
  fs.copyFileSync(at("m.gguf"), at("other.gguf"));
  fs.linkSync(at("m.gguf"), at("hard.gguf"));
  fs.symlinkSync("m.gguf", at("soft.gguf"));
  fs.symlinkSync(".", at("here"));
  fs.writeFileSync(at("data.txt"), "The cat sat on the mat.\n".repeat(40));
  fs.writeFileSync(at("notes.txt"), "Keep this.");
  fs.writeFileSync(at("notes-00001-of-00001.gguf"), "Keep this.");
  fs.writeFileSync(at("chat.jinja"), "{{ messages }}");
  await writeGguf(at("adapter.gguf"), { metadata: ADAPTER, tensors });
  await writeGguf(at("imatrix.gguf"), { metadata: { "general.type": "imatrix" }, tensors });
  await writeGguf(at("run.checkpoint"), { metadata: { "train.version": 1 }, tensors });
  fs.symlinkSync((await writeGgufShards(at("s"), { tensors }, { maxTensors: 1 }))[1], at("part.gguf"));
  return folder;
}

function contentsOf(folder: string): Record<string, string> {
  const files = [".", "hf"].flatMap((each) =>
    fs.readdirSync(join(folder, each)).map((name) => join(folder, each, name)),
  );
  return Object.fromEntries(
    files.map((path) => [path, fs.statSync(path).isFile() ? fs.readFileSync(path, "hex") : ""]),
  );
}

function runIn(folder: string, line: string): { status: number | null; stdout: string; stderr: string } {
  const args = line.replaceAll("URL", pathToFileURL(folder).href).split(" ");
  const { status, stdout, stderr } = spawnSync(process.execPath, [MAIN, ...args], { cwd: folder, encoding: "utf8" });
  return { status, stdout, stderr };
}

describe.skipIf(process.platform === "win32")("destinations (needs links, modes and signals)", () => {
  const SAME = /must name different files/;
  // An input named "absent" shows that the destination is looked at first.
  test.each([
    ["finetune URL/m.gguf -f data.txt -o m.gguf", SAME],
    ["finetune m.gguf -f data.txt -o URL/hard.gguf", SAME],
    ["finetune m.gguf -f data.txt -o a.gguf --checkpoint here/a.gguf", SAME],
    ["finetune absent -f data.txt -o notes.txt", /replace a file of another kind with an adapter/],
    ["finetune absent -f data.txt -o other.gguf", /replace a model with an adapter/],
    ["finetune absent -f data.txt -o a.gguf --checkpoint adapter.gguf", /replace an adapter with a checkpoint/],
    ["edit m.gguf chat.jinja --set-file key=chat.jinja", /replace a file of another kind/],
    ["edit adapter.gguf m.gguf --set a=1", /replace a model with an adapter/],
    ["quantize m.gguf soft.gguf q8_0", SAME],
    ["quantize m.gguf imatrix.gguf q8_0 --imatrix imatrix.gguf", SAME],
    ["quantize m.gguf run.checkpoint q8_0", /replace a checkpoint with a model/],
    ["quantize absent none/q.gguf q8_0", /the folder none is missing or read-only/],
    ["quantize absent new/ q8_0", /names a folder/],
    ["quantize m.gguf - q8_0", /regular file/],
    ["convert hf hf/expected.json", /names a json file/],
    ["convert absent notes.txt", /replace a file of another kind with a model/],
    ["convert absent hf", /it is a folder/],
    ["merge m.gguf m.gguf", SAME],
    ["merge s-00001-of-00002.gguf part.gguf", /replace one shard of a split model/],
    ["split s-00002-of-00002.gguf s --max-tensors 1", SAME],
    ["split m.gguf notes", /replace a file of another kind/],
    ["split absent none/s", /the folder none is missing/],
    ["train absent -o m.gguf", /replace a model with a trained classifier/],
    ["train absent --plot notes.txt", /replace a file of another kind with an SVG image/],
    ["demo -o notes.txt", /replace a file of another kind/],
  ])("%s is refused, and changes nothing", async (line, message) => {
    const folder = await workspace();
    const before = contentsOf(folder);
    expect(runIn(folder, line)).toEqual({ status: 1, stdout: "", stderr: expect.stringMatching(message) });
    expect(contentsOf(folder)).toEqual(before);
  });

  test.each([
    ["finetune m.gguf -f data.txt -c 16 --steps 1 -o URL/adapter.gguf", "adapter.gguf"],
    ["quantize m.gguf other.gguf q8_0", "other.gguf"],
    ["convert hf empty", "empty"],
    ["edit URL/adapter.gguf here/adapter.gguf --set a=1", "adapter.gguf"],
    ["split m.gguf s --max-tensors 15", "s-00002-of-00002.gguf"],
  ])("%s replaces a file of its own kind, and keeps its mode", async (line, name) => {
    const folder = await workspace();
    const path = join(folder, name);
    fs.writeFileSync(join(folder, "empty"), "");
    fs.chmodSync(path, 0o666);
    const before = contentsOf(folder);
    expect(runIn(folder, line)).toMatchObject({ status: 0 });
    const after = contentsOf(folder);
    expect(Object.keys(after)).toEqual(Object.keys(before));
    expect(after[path]).not.toBe(before[path]);
    expect(fs.statSync(path).mode & 0o777).toBe(0o666);
  });

  test("the library's writers keep files of other kinds too", async () => {
    const folder = await workspace();
    const before = contentsOf(folder);
    const [model, imatrix, notes] = ["m.gguf", "imatrix.gguf", "notes.txt"].map((name) => join(folder, name));
    await expectError(quantizeGguf(model, imatrix, "q8_0", { imatrix: pathToFileURL(imatrix) }), "ARGUMENT", SAME);
    await expectError(convertToGguf(join(folder, "hf"), notes), "ARGUMENT", /another kind/);
    await expectError(writeGguf(model, { metadata: ADAPTER, tensors }), "ARGUMENT", /a model with an adapter/);
    expect(contentsOf(folder)).toEqual(before);
  });

  test("a file in the hub's cache is not replaced", async () => {
    const model = fs.readFileSync(join(await workspace(), "m.gguf"));
    const hub = await startHub({ "m.gguf": model });
    await (await openGguf("hf:owner/name")).close();
    const cached = join(hub.cache, "snapshots", "a".repeat(40), "m.gguf");
    for (const path of [cached, fs.realpathSync(cached)]) {
      await expectError(quantizeGguf("hf:owner/name", path, "q8_0"), "ARGUMENT", /Hugging Face cache/);
    }
    expect(fs.readFileSync(cached).equals(model)).toBe(true);
  });

  test.each([
    ["SIGTERM", [null, "SIGTERM"]],
    ["SIGHUP", [null, "SIGHUP"]],
    ["SIGINT", [130, null]],
  ] as const)("%s in quantize leaves no temporary file", async (signal, ending) => {
    const [input, folder] = [join(scratchFolder(), "m.gguf"), scratchFolder()];
    const data = Float32Array.from({ length: 2 ** 22 }, (_, i) => Math.sin(i));
    await writeGguf(input, { tensors: tensorsOf({ "a.weight": { data, shape: [2048, 2048] } }) });
    const child = spawn(process.execPath, [
      MAIN,
      "quantize",
      input,
      join(folder, "q.gguf"),
      "iq1_m",
      "--pure",
      "-t",
      "1",
    ]);
    const sizes = () =>
      fs.readdirSync(folder).map((name) => fs.statSync(join(folder, name), { throwIfNoEntry: false })?.size);
    await expect.poll(() => sizes().some(Boolean), { interval: 5, timeout: 60_000 }).toBe(true);
    child.kill(signal);
    expect(await once(child, "close")).toEqual(ending);
    expect(fs.readdirSync(folder)).toEqual([]);
  });

  test.each([
    ["has no listener", "", { signal: "SIGTERM" }, []],
    ["exits in its listener", "process.once('SIGTERM', () => process.exit(7));", { status: 7 }, []],
    ["goes on", "process.once('SIGTERM', () => {});", { status: 0, stdout: "0\n" }, ["m.gguf"]],
  ])("a program that %s keeps its own answer to a signal during a write", (_, listen, ending, files) => {
    const folder = scratchFolder();
    const script = `import { writeGguf } from ${JSON.stringify(BUILT)}; ${listen}
      let count = 0;
      await writeGguf("m.gguf", {}, { onProgress: () => count++ || process.kill(process.pid, "SIGTERM") });
      console.log(process.listenerCount("SIGTERM") + process.listenerCount("SIGINT"));`;
    const options = { cwd: folder, encoding: "utf8" } as const;
    expect(spawnSync(process.execPath, ["--input-type=module", "-e", script], options)).toMatchObject(ending);
    expect(fs.readdirSync(folder)).toEqual(files);
  });

  test("finetune saves its checkpoint on SIGTERM, and its adapter when nobody reads its log", async () => {
    const folder = await workspace();
    const [model, data, first, second] = ["m.gguf", "data.txt", "1.gguf", "2.gguf"].map((name) => join(folder, name));
    const args = ["finetune", model, "-f", data, "-c", "16", "-t", "1"];
    const [ended, unread] = await Promise.all([
      command([...args, "-o", first, "--steps", "1000000"], (child) => {
        child.stdout.on("data", (text) => /step 0: validation/.test(text) && child.kill("SIGTERM"));
      }),
      command([...args, "-o", second, "--steps", "3"], (child) => child.stdout.destroy()),
    ]);
    expect([ended.status, unread.status]).toEqual([143, 0]);
    expect([first, `${first}.checkpoint`, second].map(fs.existsSync)).toEqual([false, true, true]);
  });
});
