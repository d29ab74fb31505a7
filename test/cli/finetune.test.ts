import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { fixture, temporaryFolder } from "../models/support.js";
import { command } from "./support.js";

const MODEL = fixture("llama-tied");
const LINE = "The cat sat on the mat, and then the other cat's hat is 12.";

function files(contents: string, name = "data.txt"): { data: string; output: string; args: string[] } {
  const folder = temporaryFolder();
  const [data, output] = [join(folder, name), join(folder, "adapter.gguf")];
  writeFileSync(data, contents);
  return { data, output, args: ["finetune", MODEL, "--type", "q8_0", "-f", data, "-o", output, "-c", "32"] };
}

test("Ctrl-C saves a checkpoint, and resuming from a Windows copy of the text gives the same adapter", async (t) => {
  t.skip(process.platform === "win32", "Windows cannot send Ctrl-C to one process");
  const flags = ["--steps", "300", "--lr", "0.01", "--validate-every", "100"];
  const whole = files(`${LINE}\n`.repeat(20));
  const parted = files(`${LINE}\n`.repeat(20));
  const [first, stopped] = await Promise.all([
    command([...whole.args, ...flags]),
    command([...parted.args, ...flags], (child) => {
      child.stdout.on("data", (text) => /step 0: validation/.test(text) && child.kill("SIGINT"));
    }),
  ]);
  expect(first.stdout).toMatch(/step 100: training loss.*\nstep 100: validation loss/);
  expect(stopped).toMatchObject({ status: 130, stderr: expect.stringContaining("resumes from") });
  expect([parted.output, `${parted.output}.checkpoint`].map(existsSync)).toEqual([false, true]);

  writeFileSync(parted.data, `\ufeff${`${LINE}\r\n`.repeat(20)}`);
  const [resumed, run] = await Promise.all([
    command([...parted.args, ...flags]),
    command([
      "run",
      MODEL,
      "--type",
      "q8_0",
      "--lora",
      whole.output,
      "--temp",
      "0",
      "-p",
      "The cat sat on the",
      "-n",
      "6",
    ]),
  ]);
  expect(resumed).toMatchObject({ status: 0, stdout: expect.stringContaining("resumed from") });
  expect(readFileSync(parted.output)).toEqual(readFileSync(whole.output));
  expect(existsSync(`${parted.output}.checkpoint`)).toBe(false);
  expect(run.stdout).toMatch(/^The cat sat on the mat, and then/);
});

test("a text keeps its blank lines unless told not to, and JSON Lines skips them", async () => {
  const adapterOf = async (contents: string, ...flags: string[]): Promise<string> => {
    const { args, output } = files(contents);
    expect(await command([...args, "--steps", "2", ...flags])).toMatchObject({ status: 0 });
    return readFileSync(output, "base64");
  };
  const [paragraphs, example] = [`${LINE}\n\n \n`.repeat(4), `${JSON.stringify({ text: LINE })}\n`];
  const [usual, kept, dropped, dense, spaced, lines] = await Promise.all([
    adapterOf(paragraphs),
    adapterOf(paragraphs, "--keep-blank-lines"),
    adapterOf(paragraphs, "--no-keep-blank-lines"),
    adapterOf(`${LINE}\n`.repeat(4)),
    adapterOf(`\n${example}\n \n${example}\n`),
    adapterOf(example + example),
  ]);
  expect([usual === kept, usual === dense, dropped === dense, spaced === lines]).toEqual([true, false, true, true]);
});

test("a checkpoint made without blank lines, as release 0.1.0 made them, resumes with no flag", async () => {
  const { args, data, output } = files(`${LINE}\n\n`.repeat(4));
  const run = (...flags: string[]) =>
    command([...args, "--steps", "2", "--checkpoint", `${data}.checkpoint`, ...flags]);
  await run("--no-keep-blank-lines");
  const adapter = readFileSync(output);
  expect(await run()).toMatchObject({ status: 0, stdout: expect.stringContaining("after step 2") });
  expect(readFileSync(output)).toEqual(adapter);
  expect(await run("--keep-blank-lines")).toMatchObject({ status: 1, stderr: expect.stringContaining("other data") });
});

test("reports a bad line by its number, and never writes over its data", async () => {
  const { args, data } = files('{"text": "a cat"}\r\n\r\n{"text": "a hat"\r\n');
  const [bad, clash] = await Promise.all([command(args), command([...args, "-o", data])]);
  expect(bad).toMatchObject({ status: 1, stderr: expect.stringMatching(/^ggml-ts: line 3 .* is not JSON.*\n$/) });
  expect(clash).toMatchObject({
    status: 1,
    stderr: expect.stringContaining("--file and --output must name different"),
  });
});
