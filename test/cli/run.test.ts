import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { ProgressBar } from "../../src/cli/output.js";
import { edited, expectedIn, fixture } from "../models/support.js";
import { command, MAIN } from "./support.js";

const model = fixture("llama-tied");
const { prompt, text } = await expectedIn(model);

test("prints its version and help", async () => {
  const { version } = JSON.parse(readFileSync(new URL("../../package.json", import.meta.url), "utf8"));
  expect(await command(["--version"])).toEqual({ status: 0, stdout: `${version}\n`, stderr: "" });
  expect((await command(["--help"])).stdout).toMatch(/demo.*run/s);
  expect((await command(["run", "--help"])).stdout).toMatch(/--backend.*--threads/s);
});

test("run streams the text to stdout, and the backend and speed to stderr", async () => {
  const flags = ["-n", "16", "--temp", "0", "--type", "F32", "--backend", "wasm", "-t", "2"];
  const { status, stdout, stderr } = await command(["run", model, "-p", prompt, ...flags]);
  expect(stderr).toMatch(
    /^backend: wasm, 2 threads\nprefill: \d+ tokens, [\d.]+ tokens\/s\ndecode: 15 tokens, [\d.]+ tokens\/s\n$/,
  );
  expect({ status, stdout }).toEqual({ status: 0, stdout: `${text}\n` });
});

test("run repeats itself for a seed, and says when the context is full", async () => {
  const sample = (seed: string): ReturnType<typeof command> =>
    command(["run", model, "-p", "a", "--seed", seed, "-c", "12"]);
  const [first, again, other] = await Promise.all(["5", "5", "6"].map(sample));
  expect(again.stdout).toBe(first.stdout);
  expect(other.stdout).not.toBe(first.stdout);
  expect(first.stderr).toContain("the context of 12 tokens is full");
});

test("run stops before the first of its stop strings", async () => {
  const stop = /[a-z]/i.exec(text.slice(prompt.length))?.[0] as string;
  const { stdout } = await command(["run", model, "-p", prompt, "--temp", "0", "--stop", stop, "--stop", "never"]);
  expect(stdout).toBe(`${text.slice(0, text.indexOf(stop, prompt.length))}\n`);
});

test.each([
  [["rn"], /unknown command 'rn'.*run/],
  [["run", model], /--prompt/],
  [["run", model, "-p", "a", "-n", "many"], /'many'.*whole number/],
  [["run", model, "-p", "a", "--type", "q9"], /q4_0, not "q9"/],
  [["run", model, "-p", "a", "--cache-type", "Q8_0"], /q8_0 cache needs a head size/],
  [["run", model, "-p", "a", "--lora", "a.gguf", "--lora", "b.gguf"], /--lora.*only once/],
  [["run", model, "-p", "a", "--backend", "gpu"], /no backend "gpu"/],
  [["run", model, "-p", prompt, "-c", "2"], /the prompt has \d+ tokens, but the context holds 2/],
  [["run", "no\x1b[2Jsuch\nfolder", "-p", "a"], /no\\x1b\[2Jsuch folder/],
])("bad input %# gets one line, and a failing exit", async (args, message) => {
  const { status, stdout, stderr } = await command(args);
  expect({ status, stdout }).toEqual({ status: 1, stdout: "" });
  expect(stderr).toMatch(/^ggml-ts: [^\n]+\n$/);
  expect(stderr).toMatch(message);
});

/** With no end token and a long context, it goes on for far longer than a test waits. */
function endlessRun(): string[] {
  const config = { eos_token_id: null, max_position_embeddings: 200_000 };
  const folder = edited("llama-tied", { "config.json": config, "generation_config.json": { eos_token_id: null } });
  return ["run", folder, "-p", "a", "-n", "200000", "-c", "200000"];
}

test("a closed pipe ends it quietly", async () => {
  const result = await command(endlessRun(), (child) => child.stdout.once("data", () => child.stdout.destroy()));
  expect(result).toMatchObject({ status: 0, stderr: "" });
});

// On Windows, one process cannot send another a Ctrl-C.
test.skipIf(process.platform === "win32")("Ctrl-C ends it quietly", async () => {
  const result = await command(endlessRun(), (child) => child.stdout.once("data", () => child.kill("SIGINT")));
  expect(result).toMatchObject({ status: 130, stderr: "" });
});

test("the progress bar draws only on a terminal, within its width, and clears itself", () => {
  const drawn = (isTTY: boolean): string[] => {
    const writes: string[] = [];
    const bar = new ProgressBar({ isTTY, columns: 50, write: (line) => writes.push(line) });
    bar.show("loading", 1e6, 4e6);
    bar.clear();
    return writes;
  };
  expect(drawn(true)).toEqual(["\r\x1b[K[######------------------]  25% of 4.0 MB  loadin", "\r\x1b[K"]);
  expect(drawn(false)).toEqual([]);
});

test("a terminal gets the model's control characters as escapes, and a pipe gets them as they are", () => {
  const args = [MAIN, "run", fixture("gpt2"), ..."-p a -n 100 --temp 100 --top-k 0 --min-p 0 --seed 1".split(" ")];
  const [piped, shown] = [false, true].map((isTTY) => {
    const preload = ["--import", `data:text/javascript,process.stdout.isTTY=${isTTY}`];
    return spawnSync(process.execPath, [...preload, ...args], { encoding: "utf8" }).stdout;
  });
  const control = /(?![\n\t])\p{Cc}/u;
  expect(piped).toMatch(control);
  expect(shown).not.toMatch(control);
  expect(shown).toMatch(/\\x[01][\da-f]/);
});
