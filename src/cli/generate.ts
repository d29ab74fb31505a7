// `ggml-ts run` and `ggml-ts chat`: stream a language model's text to standard output.
import { createInterface } from "node:readline";
import { STANDARD_INPUT } from "../base/host/files.js";
import { type Device, GgmlError } from "../index.js";
import type {
  Chat,
  ChatMessage,
  GenerateOptions,
  Generation,
  GenerationSummary,
  SessionOptions,
} from "../models/index.js";
import { loadWithProgress, type ModelFlags } from "./load-model.js";
import { counted, describeDevice } from "./output.js";
import { errorLine, printable, stopFor } from "./terminal.js";
import { claimInput, readLines, readPrompt, readTextFile } from "./text-file.js";

interface GenerationFlags extends ModelFlags, Omit<GenerateOptions, "temperature" | "processLogits" | "signal"> {
  readonly temp?: number;
  readonly context?: number;
  readonly cacheType?: SessionOptions["cacheType"];
}

export interface RunFlags extends GenerationFlags {
  readonly prompt?: string;
  readonly file?: string;
}

export interface ChatFlags extends GenerationFlags {
  readonly system?: string;
  readonly template?: string;
  readonly variables?: Record<string, unknown>;
}

/** The fraction of the context that is reserved for the reply, by dropping old turns. */
const REPLY_FRACTION = 1 / 4;

/** Streams the prompt and its continuation to standard output, and then reports the speed on standard error. */
export async function run(device: Device, source: string, flags: RunFlags, signal: AbortSignal): Promise<void> {
  const text = await readPrompt(flags, signal);
  // Drop a file's trailing newline, as llama.cpp does, so that the model continues the last line.
  const prompt = flags.prompt ?? text.replace(/\n$/, "");
  const model = await loadWithProgress(device, source, flags, signal);
  const session = model.createSession(sessionOptions(flags));
  const generation = session.generate(prompt, generateOptions(flags, signal));
  process.stdout.write(terminalSafe(prompt));
  await printGeneration(generation);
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

/** Answers each line of standard input. Only the replies go to standard output. */
export async function chat(device: Device, source: string, flags: ChatFlags): Promise<void> {
  const interrupts = new ChatInterrupts();
  try {
    await chatLoop(device, source, flags, interrupts);
  } catch (error) {
    if (!interrupts.quit.aborted) throw error;
  }
}

async function chatLoop(device: Device, source: string, flags: ChatFlags, interrupts: ChatInterrupts): Promise<void> {
  const { system, variables } = flags;
  claimInput(STANDARD_INPUT);
  const template = flags.template === undefined ? undefined : await readTextFile(flags.template, interrupts.quit);
  if (template?.trim() === "") throw new GgmlError("ARGUMENT", "the file that --template names is empty");
  const model = await loadWithProgress(device, source, flags, interrupts.quit);
  const chat = model.createChat({ system, template, variables, ...sessionOptions(flags) });
  const lengthOf = async (messages: ChatMessage[], content: string): Promise<number> => {
    const options = { addGenerationPrompt: true, template, variables };
    const conversation = [...messages, { role: "user", content }];
    const tokens = await model.tokenizer.encodeChatWithin(conversation, options, chat.contextLength);
    return tokens?.length ?? Number.POSITIVE_INFINITY;
  };
  // Report bad flags and a missing template before the user types. A reply is lazy, so this one generates nothing.
  chat.send("", generateOptions(flags, interrupts.quit));
  await lengthOf(chat.messages, "Hello");

  const isInteractive = Boolean(process.stdin.isTTY && process.stderr.isTTY);
  if (isInteractive) console.error("Ctrl-C stops a reply. Ctrl-D ends the chat.");
  for await (const each of isInteractive ? promptLines(interrupts) : readLines(STANDARD_INPUT, interrupts.quit)) {
    if (interrupts.quit.aborted) break;
    if (each.trim() === "") continue;
    // Concatenated files have a byte-order mark at the start of each.
    const line = each.replace(/^\ufeff/, "");
    try {
      await interrupts.replying(async (signal) => {
        await trimHistory(chat, flags.maxTokens ?? undefined, (messages) => lengthOf(messages, line));
        const reply = chat.send(line, generateOptions(flags, signal));
        await printGeneration(reply);
        if (reply.summary.reason === "context") {
          console.error(`stopped: the context of ${chat.contextLength} tokens is full`);
        }
      });
    } catch (error) {
      // In an interactive chat, one message that is too long does not end the conversation.
      if (!(isInteractive && error instanceof GgmlError && error.code === "ARGUMENT")) throw error;
      process.stderr.write(errorLine(error.message));
    }
  }
}

/** Reads lines interactively, with a prompt and line editing. */
async function* promptLines({ quit, interrupt }: ChatInterrupts): AsyncGenerator<string> {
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

/** Drops the oldest turns, but not the system message, until the context has room for a reply. */
async function trimHistory(
  chat: Chat,
  maxTokens: number | undefined,
  lengthWith: (messages: ChatMessage[]) => Promise<number>,
): Promise<void> {
  const { messages, contextLength } = chat;
  const maxPromptLength =
    contextLength - Math.min(maxTokens ?? contextLength, Math.ceil(contextLength * REPLY_FRACTION));
  const first = messages[0]?.role === "system" ? 1 : 0;
  let length = await lengthWith(messages);
  let dropped = 0;
  for (; length > maxPromptLength && messages.length > first; dropped++) {
    messages.splice(first, 2);
    length = await lengthWith(messages);
  }
  if (length >= contextLength) {
    const count = Number.isFinite(length) ? length : `over ${contextLength}`;
    const lengths = `the message makes a prompt of ${count} tokens, and the context holds ${contextLength}`;
    throw new GgmlError("ARGUMENT", `${lengths}, which leaves no room for a reply; shorten it, or raise --context`);
  }
  if (dropped === 0) return;
  chat.messages = messages;
  console.error(`forgot the oldest ${counted(dropped, "turn")}, to fit the context of ${contextLength} tokens`);
}

/** Ctrl-C aborts the current reply, or quits if there is none. A closed pipe does both. */
class ChatInterrupts {
  readonly #quitController = new AbortController();
  readonly quit = this.#quitController.signal;
  #reply: AbortController | undefined;

  constructor() {
    process.on("SIGINT", this.interrupt);
    process.stdout.on("error", () => {
      this.#reply?.abort();
      this.#quitController.abort();
    });
  }

  readonly interrupt = (): void => {
    if (this.#reply?.signal.aborted === false) this.#reply.abort();
    else {
      // With no handler, the next Ctrl-C kills the process.
      process.off("SIGINT", this.interrupt);
      stopFor("SIGINT");
      this.#quitController.abort();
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

function sessionOptions({ context, cacheType }: GenerationFlags): SessionOptions {
  return { contextLength: context, cacheType };
}

function generateOptions(flags: GenerationFlags, signal: AbortSignal): GenerateOptions {
  const { maxTokens, stop, repetitionPenalty, temp, topK, topP, minP, seed } = flags;
  return { maxTokens, stop, repetitionPenalty, temperature: temp, topK, topP, minP, seed, signal };
}

/** Streams the text to standard output, and ends the line. */
async function printGeneration(generation: Generation): Promise<void> {
  try {
    for await (const { text } of generation) process.stdout.write(terminalSafe(text));
  } finally {
    await new Promise((resolve) => process.stdout.write("\n", resolve));
  }
}

/** Tokens come from a file, and could hold terminal escape sequences. A pipe gets the text unchanged. */
function terminalSafe(text: string): string {
  return process.stdout.isTTY ? text.replace(/[^\n\t]+/g, printable) : text;
}
