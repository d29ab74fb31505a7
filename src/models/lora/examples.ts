// Parses and checks training data. Each example keeps its location in the data, for errors.

import { isRecord, show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import { type ChatMessage, messageProblem } from "../tokenizers/chat/messages.js";
import { normalizeNewlines } from "../tokenizers/tokenizer.js";

/** The loss covers all of a `text`, only the `completion` of a prompt, and only the assistant's `messages`. */
export type TrainingExample =
  | { readonly text: string }
  | { readonly prompt: string; readonly completion: string }
  | {
      /** An assistant's message with a `weight` of 0 is read, but not learnt. */
      readonly messages: readonly (ChatMessage & { readonly weight?: number | null })[];
      /** The tools' definitions for the chat template, or their JSON. */
      readonly tools?: readonly object[] | string | null;
      /** More variables for the template, such as `enable_thinking`. */
      readonly chat_template_kwargs?: Readonly<Record<string, unknown>> | null;
    };

/** @internal */
export interface Conversation {
  readonly messages: readonly ChatMessage[];
  /** The indices of the messages to learn. */
  readonly replies: readonly number[];
  readonly variables: Readonly<Record<string, unknown>>;
}

/** One long text; or examples, as objects or as the text of a JSON Lines file. */
export type TrainingData =
  { readonly text: string } | { readonly examples: readonly TrainingExample[] } | { readonly jsonLines: string };

/** @internal */
export interface LabelledExample {
  /** Such as "line 3 of the training data". */
  readonly location: string;
  readonly example: Exclude<TrainingExample, { messages: unknown }> | Conversation;
}

const FORMS = '{"text"}, {"prompt", "completion"} or {"messages"}';

/** @internal */
export function parseExamples(data: TrainingData, label: string): LabelledExample[] {
  const { text, examples, jsonLines } = (isRecord(data) && Object.keys(data).length === 1 ? data : {}) as Record<
    string,
    unknown
  >;
  if (typeof text === "string") return [{ location: label, example: { text: normalizeNewlines(text) } }];
  if (Array.isArray(examples))
    return Array.from(examples, (each, i) => checkExample(each, `example ${i + 1} of ${label}`));
  if (typeof jsonLines !== "string") {
    throw new GgmlError("ARGUMENT", `${label} must be { text }, { examples } or { jsonLines }, not ${show(data)}`);
  }
  const listed = parseJsonArray(normalizeNewlines(jsonLines));
  if (listed !== undefined) return parseExamples({ examples: listed }, label);
  return normalizeNewlines(jsonLines)
    .split("\n")
    .flatMap((line, i) => (line.trim() === "" ? [] : [parseLine(line, `line ${i + 1} of ${label}`)]));
}

/** Many data sets come as one JSON array. A line of JSON Lines is never one. */
function parseJsonArray(text: string): TrainingExample[] | undefined {
  if (!/^\s*\[\s*\{/.test(text)) return undefined;
  try {
    return JSON.parse(text);
  } catch {
    return undefined; // Reading it by lines says what is wrong.
  }
}

function parseLine(line: string, location: string): LabelledExample {
  let value: unknown;
  try {
    // Concatenated files can have a byte order mark on any line, which trimming drops.
    value = JSON.parse(line.trim());
  } catch (cause) {
    const problem = `${location} is not JSON (${(cause as Error).message})`;
    throw new GgmlError("FORMAT", `${problem}; each line must be one whole object: ${FORMS}`, { cause });
  }
  return checkExample(value, location);
}

/** Other keys, such as an id, are ignored. So are null ones, which exports of tables have. */
function checkExample(value: unknown, location: string): LabelledExample {
  const refuse = (problem: string): never => {
    throw new GgmlError("FORMAT", `${location} ${problem}`);
  };
  const fields = isRecord(value) ? value : refuse(`must be an object, ${FORMS}, not ${show(value)}`);
  const has = (key: string): boolean => (fields[key] ?? undefined) !== undefined;
  const string = (key: string): string =>
    typeof fields[key] === "string" ? fields[key] : refuse(`needs a string for "${key}", not ${show(fields[key])}`);

  const forms = [has("text"), has("completion"), has("messages")].filter(Boolean).length;
  if (forms !== 1) refuse(`must have just one of the forms ${FORMS}, but its keys are ${show(Object.keys(fields))}`);
  if (has("text")) return { location, example: { text: string("text") } };
  if (has("completion")) return { location, example: { prompt: string("prompt"), completion: string("completion") } };

  return { location, example: conversationOf(fields, refuse) };
}

function conversationOf(fields: Record<string, unknown>, refuse: (problem: string) => never): Conversation {
  const given = Array.isArray(fields.messages) ? fields.messages : refuse('needs an array for "messages"');
  const replies: number[] = [];
  const messages = Array.from(given, (each, i): ChatMessage => {
    const problem = messageProblem(each);
    if (problem !== undefined) refuse(`is refused: message ${i + 1} ${problem}`);
    const { weight, ...message } = each;
    if (![0, 1].includes(weight ?? 1)) refuse(`needs 0 or 1 for "weight" in message ${i + 1}, not ${show(weight)}`);
    const { role, ...fieldsToLearn } = message;
    if (role !== "assistant" && /^\W*assistant\W*$/i.test(role.normalize("NFKC"))) {
      refuse(`has the role ${show(role)} in message ${i + 1}, which would not be learnt; write "assistant"`);
    }
    if (role !== "assistant" || weight === 0) return message;
    const values = Object.values(fieldsToLearn).flat();
    if (values.every((value) => value === null || value === undefined)) {
      refuse(`has neither a content nor "tool_calls" to learn in message ${i + 1}`);
    }
    replies.push(i);
    return message;
  });
  if (replies.length === 0) refuse('has no message from the "assistant" to learn, with a "weight" of 1 or none');

  const variables = fields.chat_template_kwargs ?? {};
  if (!isRecord(variables)) return refuse(`needs an object for "chat_template_kwargs", not ${show(variables)}`);
  const listIn = (key: string): object[] | undefined => {
    const list = parseIfJson(fields[key]) ?? undefined;
    if (list === undefined || (Array.isArray(list) && list.every(isRecord))) return list;
    return refuse(`needs a list of objects for "${key}", not ${show(fields[key])}`);
  };
  // OpenAI's older format has `functions`.
  const tools = listIn("tools") ?? listIn("functions")?.map((each) => ({ type: "function", function: each }));
  return { messages, replies, variables: { ...variables, ...(tools?.length && { tools }) } };
}

/** A table cannot hold schemas that differ from row to row, so its exports have them as JSON text. */
function parseIfJson(value: unknown): unknown {
  try {
    return typeof value === "string" ? JSON.parse(value || "null") : value;
  } catch {
    return value;
  }
}
