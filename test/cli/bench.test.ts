import { expect, test } from "vitest";
import { edited, fixture } from "../models/support.js";
import { command } from "./support.js";

const model = fixture("llama-tied");

test("prints both speeds, and by default keeps within the model's context", async () => {
  const short = edited("llama-tied", { "config.json": { max_position_embeddings: 40 } });
  const { status, stdout, stderr } = await command(["bench", short, "-n", "5", "--backend", "wasm", "-t", "2"]);
  expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
  const speed = String.raw`[\d.]+ tokens/s \([\d.]+ to [\d.]+ in 3 runs\)`;
  expect(stdout).toMatch(
    new RegExp(`^backend: wasm, 2 threads\nprefill: 40 tokens, ${speed}\ndecode: 5 tokens, ${speed}\n$`),
  );
});

test("--json gives two numbers, or null for a phase of no tokens", async () => {
  const json = async (...flags: string[]) => JSON.parse((await command(["bench", model, "--json", ...flags])).stdout);
  const isSpeed = expect.toSatisfy((speed: number) => Number.isFinite(speed) && speed > 0);
  expect(await json("-p", "9", "-n", "3", "-r", "2")).toEqual({ prefill: isSpeed, decode: isSpeed });
  expect(await json("-p", "0", "-n", "3")).toEqual({ prefill: null, decode: isSpeed });
});

test.each([
  [["-p", "0", "-n", "0"], /nothing to time/],
  [["-p", "99999999999"], /99999999999 tokens do not fit in the model's context of \d+/],
  [["-r", "0"], /1 or more/],
])("%j gets one line, and a failing exit", async (flags, message) => {
  const { status, stdout, stderr } = await command(["bench", model, ...flags]);
  expect({ status, stdout }).toEqual({ status: 1, stdout: "" });
  expect(stderr).toMatch(/^ggml-ts: [^\n]+\n$/);
  expect(stderr).toMatch(message);
});
