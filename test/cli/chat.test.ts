import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { expect, onTestFinished, test } from "vitest";
import { chatFolder, templateOf } from "../models/chat-support.js";
import { collect, edited, fixture, temporaryFolder } from "../models/support.js";
import { command, MAIN } from "./support.js";

const piping = (input: string) => (child: ChildProcess) => child.stdin?.on("error", () => {}).end(input);

test("chat answers each line of a pipe, whatever its line ends", async () => {
  const folder = chatFolder("smollm2");
  const device = await openDevice();
  onTestFinished(() => device.dispose());
  const chat = (await loadModel(device, folder)).createChat({ system: "mat" });
  const options = { seed: 4, maxTokens: 6, repetitionPenalty: 1.5 };
  const replies = [await collect(chat.send("cat", options)), await collect(chat.send("hat", options))];
  const flags = ["--system", "mat", "--seed", "4", "-n", "6", "--repetition-penalty", "1.5"];
  expect(await command(["chat", folder, ...flags], piping("\ufeffcat\r\n \r\nhat"))).toEqual({
    status: 0,
    stdout: replies.map(({ text }) => `${text}\n`).join(""),
    stderr: "",
  });
});

test("chat forgets old turns to make room, and refuses a message that cannot fit", async () => {
  const template = join(temporaryFolder(), "chat.jinja");
  writeFileSync(template, templateOf("qwen3"));
  const args = ["chat", fixture("llama-tied"), "--template", template, "-c", "36", "-n", "2", "--seed", "1"];
  const { status, stderr } = await command(args, piping(`a\nb\n${"~".repeat(40)}\n`));
  expect(stderr).toMatch(
    /^forgot the oldest 1 turn, .* 36 tokens\nggml-ts: .* of \d+ tokens, and the context holds 36.*\n$/,
  );
  expect(status).toBe(1);
});

test("chat refuses a line of 10 MB without encoding it", async () => {
  const template = join(temporaryFolder(), "chat.jinja");
  writeFileSync(template, templateOf("qwen3"));
  const args = ["chat", fixture("llama-tied"), "--template", template, "-c", "36"];
  const { status, stderr } = await command(args, piping("cat".repeat(3_400_000)));
  expect([status, stderr]).toEqual([1, expect.stringMatching(/a prompt of over 36 tokens/)]);
});

test.each([
  [[], /no chat template/],
  [["--variables", "[]"], /JSON object/],
])("chat with %j fails with one line, before it reads any input", async (flags, message) => {
  const { status, stdout, stderr } = await command(["chat", fixture("llama-tied"), ...flags]);
  expect({ status, stdout }).toEqual({ status: 1, stdout: "" });
  expect(stderr).toMatch(/^ggml-ts: [^\n]+\n$/);
  expect(stderr).toMatch(message);
});

/** With no end token and a long context, a reply goes on for far longer than a test waits. */
function endlessChat(): string[] {
  const folder = edited("llama-2", {
    "config.json": { eos_token_id: null, max_position_embeddings: 200_000 },
    "generation_config.json": { eos_token_id: null },
    "tokenizer_config.json": { chat_template: "{{ messages[-1].content }}" },
  });
  return ["chat", folder, "-c", "200000"];
}

test("on a terminal, Ctrl-C stops a reply and Ctrl-D ends the chat", async () => {
  const terminal = "data:text/javascript,process.stdin.isTTY=process.stderr.isTTY=true";
  const child = spawn(process.execPath, ["--import", terminal, MAIN, ...endlessChat()]);
  onTestFinished(() => void child.kill());
  const prompted = (): Promise<void> =>
    new Promise((resolve) => child.stderr.on("data", (text) => `${text}`.includes("> ") && resolve()));
  await prompted();
  child.stdin.write("a\r");
  await once(child.stdout, "data");
  child.stdin.write("\x03");
  await prompted();
  child.stdin.write("\x04");
  expect(await once(child, "close")).toEqual([0, null]);
});

// On Windows, one process cannot send another a Ctrl-C.
test.skipIf(process.platform === "win32")("from a pipe, Ctrl-C stops a reply, and otherwise the chat", async () => {
  const stopped = command(endlessChat(), (child) => {
    child.stdin.end("a\n");
    child.stdout.once("data", () => child.kill("SIGINT"));
  });
  const ended = command([...endlessChat(), "-c", "8"], (child) => {
    child.stdin.write("a\n");
    child.stderr.once("data", () => child.kill("SIGINT"));
  });
  expect(await Promise.all([stopped, ended])).toMatchObject([{ status: 0, stderr: "" }, { status: 130 }]);
});

test("a closed pipe ends the chat quietly", async () => {
  const result = await command(endlessChat(), (child) => {
    child.stdin.write("a\n");
    child.stdout.once("data", () => child.stdout.destroy());
  });
  expect(result).toMatchObject({ status: 0, stderr: "" });
});
