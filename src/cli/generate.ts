// What the run and chat commands share.

import { createInterface } from "node:readline";
import { STANDARD_INPUT } from "../base/host/pipes.js";
import type { Device } from "../index.js";
import { GgmlError } from "../index.js";
import type {
  Chat,
  ChatMessage,
  GenerateOptions,
  Generation,
  GenerationSummary,
  SessionOptions,
} from "../models/index.js";
import type { ModelFlags } from "./load-model.js";
import { loadWithProgress } from "./load-model.js";
import { counted, describeDevice } from "./output.js";
import { errorLine, printable, stopFor } from "./terminal.js";
import { claimInput, readLines, readPrompt, readTextFile } from "./text-file.js";

export interface GeneratingFlags extends ModelFlags, Omit<GenerateOptions, "temperature" | "processLogits" | "signal"> {
  readonly temp?: number;
  readonly context?: number;
  readonly cacheType?: SessionOptions["cacheType"];
}

export function sessionOptions({ context, cacheType }: GeneratingFlags): SessionOptions {
  return { contextLength: context, cacheType };
}

function generateOptions(flags: GeneratingFlags, signal: AbortSignal): GenerateOptions {
  const { maxTokens, stop, repetitionPenalty, temp, topK, topP, minP, seed } = flags;
  return { maxTokens, stop, repetitionPenalty, temperature: temp, topK, topP, minP, seed, signal };
}

/** Streams the text to standard output, and ends the line. */
async function printPieces(generation: Generation): Promise<void> {
  try {
    for await (const { text } of generation) process.stdout.write(shown(text));
  } finally {
    await new Promise((resolve) => process.stdout.write("\n", resolve));
  }
}

/** A token is text from a file, and could steer a terminal. A pipe gets it exactly. */
export function shown(text: string): string {
  return process.stdout.isTTY ? text.replace(/[^\n\t]+/g, printable) : text;
}

export interface RunFlags extends GeneratingFlags {
  readonly prompt?: string;
  readonly file?: string;
}

/** Streams the prompt and its continuation to standard output, and then reports the speed on standard error. */
export async function run(device: Device, source: string, flags: RunFlags, signal: AbortSignal): Promise<void> {
  const text = await readPrompt(flags, signal);
  // An editor ends the last line, where the model should go on with it. llama.cpp drops that end too.
  const prompt = flags.prompt ?? text.replace(/\n$/, "");
  const model = await loadWithProgress(device, source, flags, signal);
  const session = model.createSession(sessionOptions(flags));
  const generation = session.generate(prompt, generateOptions(flags, signal));
  process.stdout.write(shown(prompt));
  await printPieces(generation);
  if (signal.aborted) return;
  const { summary } = generation;
  if (summary.reason === "context") console.error(`stopped: the context of ${session.contextLength} tokens is full`);
  console.error(`${describeDevice(device.info)}\n${describeSpeed(summary)}`);
}

function describeSpeed({ prefill, decode }: GenerationSummary): string {
  return Object.entries({ prefill, decode })
    .map(([phase, { tokens, seconds }]) => {
      const speed = tokens > 0 ? `, ${(tokens / seconds).toFixed(1)} tokens/s` : "";
      return `${phase}: ${counted(tokens, "token")}${speed}`;
    })
    .join("\n");
}

export interface ChatFlags extends GeneratingFlags {
  readonly system?: string;
  readonly template?: string;
  readonly variables?: Record<string, unknown>;
}

/** The share of the context that old turns give up, so that a reply has room. */
const REPLY_SHARE = 1 / 4;

/** Ctrl-C stops the reply that is being written, or else the command. So does a closed pipe. */
class Interruptions {
  readonly #quitting = new AbortController();
  readonly quit = this.#quitting.signal;
  #reply: AbortController | undefined;

  constructor() {
    process.on("SIGINT", this.interrupt);
    process.stdout.on("error", () => {
      this.#reply?.abort();
      this.#quitting.abort();
    });
  }

  readonly interrupt = (): void => {
    if (this.#reply?.signal.aborted === false) this.#reply.abort();
    else {
      // The next one ends the process at once.
      process.off("SIGINT", this.interrupt);
      stopFor("SIGINT");
      this.#quitting.abort();
    }
  };

  async replying(reply: (signal: AbortSignal) => Promise<void>): Promise<void> {
    this.#reply = new AbortController();
    try {
      await reply(this.#reply.signal);
    } catch (error) {
      if (!this.#reply.signal.aborted) throw error;
    } finally {
      this.#reply = undefined;
    }
  }
}

/** Answers each line of standard input. Only the replies go to standard output. */
export async function chat(device: Device, source: string, flags: ChatFlags): Promise<void> {
  const interruptions = new Interruptions();
  try {
    await converse(device, source, flags, interruptions);
  } catch (error) {
    if (!interruptions.quit.aborted) throw error;
  }
}

async function converse(device: Device, source: string, flags: ChatFlags, interruptions: Interruptions): Promise<void> {
  const { system, variables } = flags;
  claimInput(STANDARD_INPUT);
  const template = flags.template === undefined ? undefined : await readTextFile(flags.template, interruptions.quit);
  if (template?.trim() === "") throw new GgmlError("ARGUMENT", "the file that --template names is empty");
  const model = await loadWithProgress(device, source, flags, interruptions.quit);
  const chat = model.createChat({ system, template, variables, ...sessionOptions(flags) });
  const lengthOf = async (messages: ChatMessage[], content: string): Promise<number> => {
    const options = { addGenerationPrompt: true, template, variables };
    const conversation = [...messages, { role: "user", content }];
    const tokens = await model.tokenizer.encodeChatWithin(conversation, options, chat.contextLength);
    return tokens?.length ?? Number.POSITIVE_INFINITY;
  };
  // Bad flags and a missing template are reported before anyone has typed. A reply that is never read does nothing.
  chat.send("", generateOptions(flags, interruptions.quit));
  await lengthOf(chat.messages, "Hello");

  const isInteractive = Boolean(process.stdin.isTTY && process.stderr.isTTY);
  if (isInteractive) console.error("Ctrl-C stops a reply. Ctrl-D ends the chat.");
  for await (const each of isInteractive ? typedLines(interruptions) : readLines(STANDARD_INPUT, interruptions.quit)) {
    if (interruptions.quit.aborted) break;
    if (each.trim() === "") continue;
    // Files that were joined have a byte-order mark where each began.
    const line = each.replace(/^\ufeff/, "");
    try {
      await interruptions.replying(async (signal) => {
        await makeRoom(chat, flags.maxTokens ?? undefined, (messages) => lengthOf(messages, line));
        const reply = chat.send(line, generateOptions(flags, signal));
        await printPieces(reply);
        if (reply.summary.reason === "context") {
          console.error(`stopped: the context of ${chat.contextLength} tokens is full`);
        }
      });
    } catch (error) {
      // One message that is too long need not cost a person the conversation.
      if (!(isInteractive && error instanceof GgmlError && error.code === "ARGUMENT")) throw error;
      process.stderr.write(errorLine(error.message));
    }
  }
}

/** The lines that a person types at a prompt. */
async function* typedLines({ quit, interrupt }: Interruptions): AsyncGenerator<string> {
  if (quit.aborted) return;
  const lines = createInterface({
    input: process.stdin,
    output: process.stderr,
    terminal: true,
    crlfDelay: Infinity,
    signal: quit,
  });
  let isPrompting = true;
  // A terminal in raw mode sends Ctrl-C as a key.
  lines.on("SIGINT", interrupt).on("close", () => {
    isPrompting = false;
  });
  try {
    lines.prompt();
    for await (const line of lines) {
      yield line;
      if (isPrompting) lines.prompt(true);
    }
  } finally {
    lines.close();
    process.stdin.destroy();
    process.stderr.write("\n");
  }
}

/** Forgets the oldest turns, but not the system message, until a reply has room. */
async function makeRoom(
  chat: Chat,
  maxTokens: number | undefined,
  lengthWith: (messages: ChatMessage[]) => Promise<number>,
): Promise<void> {
  const { messages, contextLength } = chat;
  const room = contextLength - Math.min(maxTokens ?? contextLength, Math.ceil(contextLength * REPLY_SHARE));
  const first = messages[0]?.role === "system" ? 1 : 0;
  let length = await lengthWith(messages);
  let forgotten = 0;
  for (; length > room && messages.length > first; forgotten++) {
    messages.splice(first, 2);
    length = await lengthWith(messages);
  }
  if (length >= contextLength) {
    const count = Number.isFinite(length) ? length : `over ${contextLength}`;
    const lengths = `the message makes a prompt of ${count} tokens, and the context holds ${contextLength}`;
    throw new GgmlError("ARGUMENT", `${lengths}, which leaves no room for a reply; shorten it, or raise --context`);
  }
  if (forgotten === 0) return;
  chat.messages = messages;
  console.error(`forgot the oldest ${counted(forgotten, "turn")}, to fit the context of ${contextLength} tokens`);
}
