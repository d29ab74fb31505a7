import { type ChildProcess, execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { open } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { openRecording } from "ggml-ts/models";
import { readIdx } from "ggml-ts/train";
import { describe, expect, test } from "vitest";
import { readTextFile } from "../../src/cli/text-file.js";
import { fixture as formatFixture, scratchFolder } from "../formats/support.js";
import { chatFolder } from "../models/chat-support.js";
import { expectedOf, speechFixture, wavHeader } from "../models/speech-support.js";
import { expectedIn, fixture } from "../models/support.js";
import { command, MAIN } from "./support.js";

const MODEL = fixture("llama-tied");
const BERT = fixture("../embeddings/bert");
const SAMPLE = formatFixture("sample.gguf");
const piping = (input: string | Uint8Array) => (child: ChildProcess) => child.stdin?.on("error", () => {}).end(input);
const utf16 = (text: string): Buffer => Buffer.from(`\ufeff${text}`, "utf16le");

function saved(contents: string | Uint8Array): string {
  const path = join(scratchFolder(), "file");
  fs.writeFileSync(path, contents);
  return path;
}

test("chat decodes its input as -f does", async () => {
  const args = ["chat", chatFolder("smollm2"), "--temp", "0", "-n", "6", "-t", "1"];
  const latin = Buffer.from("café\n", "latin1");
  const inputs = ["café\nhat\n", utf16("café\r\nhat\r\n"), utf16("café\rhat").swap16(), latin];
  const [plain, little, big, refused] = await Promise.all(inputs.map((input) => command(args, piping(input))));
  expect(plain).toMatchObject({ status: 0, stdout: expect.stringMatching(/\n.*\n$/s) });
  expect([little, big]).toEqual([plain, plain]);
  const path = saved(latin);
  const { stderr } = await command(["embed", BERT, "-f", path]);
  expect(stderr).toMatch(/save it as UTF-8/);
  expect(refused).toEqual({ status: 1, stdout: "", stderr: stderr.replace(path, "standard input") });
});

test("run and tokenize read a file or standard input", async () => {
  const { prompt, text, texts } = await expectedIn(MODEL);
  const run = ["run", MODEL, "-n", "16", "--temp", "0", "-t", "1", "-f"];
  const results = await Promise.all([
    command([...run, saved(utf16(`${prompt}\r\n`))]),
    command([...run, "-"], piping(prompt)),
    command(["tokenize", MODEL, "-f", "-"], piping(texts[0].text)),
  ]);
  expect(results.map(({ stdout }) => stdout)).toEqual([`${text}\n`, `${text}\n`, `[${texts[0].ids}]\n`]);
});

test("transcribe reads a WAV file from standard input", async () => {
  const { samples, text } = await expectedOf("base");
  const wav = Buffer.concat([wavHeader(16000, samples.length), new Uint8Array(samples.buffer)]);
  const result = await command(["transcribe", speechFixture("models/base"), "-", "-t", "1"], piping(wav));
  expect(result).toEqual({ status: 0, stdout: `${text}\n`, stderr: "" });
});

test.each([
  [["embed", BERT, "-t", "1", "-f"], () => saved("a cat\nthe hat\n")],
  [["perplexity", MODEL, "-t", "1", "-c", "16", "-f"], () => saved("The cat sat on the mat. ".repeat(20))],
  [["info"], () => SAMPLE],
  [["info"], () => join(MODEL, "model.safetensors")],
])("- stands for the file in case %#", async (args, file) => {
  const path = file();
  const [named, piped] = await Promise.all([
    command([...args, path]),
    command([...args, "-"], piping(fs.readFileSync(path))),
  ]);
  expect(named.status).toBe(0);
  expect(piped).toEqual(named);
});

test("edit takes a value or its edits from standard input", async () => {
  const [first, second] = ["1.gguf", "2.gguf"].map((name) => join(scratchFolder(), name));
  await command(["edit", SAMPLE, first, "--set-file", "a=-"], piping("é"));
  await command(["edit", first, second, "--from", "-"], piping(utf16("rename a=b\r\n")));
  expect(JSON.parse((await command(["info", second, "--json"])).stdout).metadata.b).toBe("é");
});

test.each([
  [["chat", MODEL, "--template", "-"], /standard input can be read only once/],
  [["run", MODEL, "-p", "a", "-f", "-"], /cannot be used with/],
])("refuses two texts for one input, in case %#", async (args, message) => {
  expect(await command(args, piping("a"))).toEqual({ status: 1, stdout: "", stderr: expect.stringMatching(message) });
});

test("an empty template file is refused as such", async () => {
  const result = await command(["chat", MODEL, "--template", saved("\n")], piping("a"));
  expect(result).toEqual({ status: 1, stdout: "", stderr: expect.stringMatching(/--template names is empty/) });
});

describe.skipIf(process.platform === "win32")("with a shell's tools (needs mkfifo and ulimit)", () => {
  function namedPipe(): string {
    const path = join(scratchFolder(), "pipe");
    execFileSync("mkfifo", [path]);
    return path;
  }

  function pipeOf(bytes: Uint8Array, step = bytes.length): string {
    const path = namedPipe();
    void open(path, "w").then(async (pipe) => {
      for (let at = 0; at < bytes.length; at += step)
        await Promise.all([pipe.write(bytes.subarray(at, at + step)), sleep(2)]);
      await pipe.close();
    });
    return path;
  }

  test.each([Buffer.from, utf16])(
    "a text that comes a byte at a time is the same text, in encoding %#",
    async (encode) => {
      const bytes = (encode as typeof utf16)("é🦙\r\n\r\n\na\r");
      expect(await readTextFile(pipeOf(bytes, 1))).toBe("é🦙\n\n\na\n");
    },
  );

  test("the library reads WAV and IDX files from a named pipe", async () => {
    const wav = fs.readFileSync(speechFixture("sounds/ffmpeg-piped.wav"));
    expect(await (await openRecording(pipeOf(wav))).read()).toEqual(await (await openRecording(wav)).read());
    const idx = await readIdx(pipeOf(Uint8Array.of(0, 0, 8, 1, 0, 0, 0, 2, 7, 9)));
    expect(idx).toEqual({ shape: [2], data: Uint8Array.of(7, 9) });
  });

  test("a model, which is read by range, is refused from a pipe", async () => {
    expect((await command(["run", "-", "-p", "a"], piping("GGUF"))).stderr).toMatch(/is a pipe .* save it to a file/);
  });

  test("Ctrl-C ends a command that waits for a named pipe", async () => {
    const path = namedPipe();
    const child = spawn(process.execPath, [MAIN, "tokenize", MODEL, "-f", path]);
    const pipe = await open(path, "w");
    child.kill("SIGINT");
    expect([
      [130, null],
      [null, "SIGINT"],
    ]).toContainEqual(await once(child, "close"));
    await pipe.close();
  });

  // The file has room for one more byte, so the first write is a short one.
  test.each([
    [["embed", BERT, "-p", "a"]],
    [["info", SAMPLE, "--json"]],
    [["dump", SAMPLE, "f16"]],
    [["tokenize", MODEL, "-p", "a"]],
    [["run", MODEL, "-p", "a cat"]],
    [["chat", "CHAT", "-n", "4", "--temp", "0"]],
    [["--help"]],
    [["--version"]],
  ])("output that is cut short is a failure, in case %#", (words) => {
    const args = words.map((word) => (word === "CHAT" ? chatFolder("smollm2") : word));
    const script =
      'ulimit -f 1; head -c 4096 /dev/zero >"$0"; head -c $(($(wc -c <"$0") - 1)) /dev/zero >"$0.out"; exec "$@" >>"$0.out" 2>&3';
    const { status, output } = spawnSync("sh", ["-c", script, saved(""), process.execPath, MAIN, ...args], {
      input: "cat\nhat\n",
      stdio: ["pipe", "ignore", "ignore", "pipe"],
    });
    expect([status, `${output[3]}`]).toEqual([1, "ggml-ts: cannot write the output: file too large\n"]);
  });
});
