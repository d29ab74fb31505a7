// Training data as users give it, checked, with a name for each example to use in errors.

import { isRecord, show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import { type ChatMessage, messageProblem } from "../tokenizers/chat/messages.js";

/** All of a `text` is learnt, but only the `completion` of a prompt, and only the assistant's `messages`. */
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
export interface Placed {
  /** Such as "line 3 of the training data". */
  readonly place: string;
  readonly example: Exclude<TrainingExample, { messages: unknown }> | Conversation;
}

const FORMS = '{"text"}, {"prompt", "completion"} or {"messages"}';

/** @internal */
export function examplesOf(data: TrainingData, label: string): Placed[] {
  const { text, examples, jsonLines } = (isRecord(data) && Object.keys(data).length === 1 ? data : {}) as Record<
    string,
    unknown
  >;
  if (typeof text === "string") return [{ place: label, example: { text: cleaned(text) } }];
  if (Array.isArray(examples)) return Array.from(examples, (each, i) => checked(each, `example ${i + 1} of ${label}`));
  if (typeof jsonLines !== "string") {
    throw new GgmlError("ARGUMENT", `${label} must be { text }, { examples } or { jsonLines }, not ${show(data)}`);
  }
  const listed = arrayIn(cleaned(jsonLines));
  if (listed !== undefined) return examplesOf({ examples: listed }, label);
  return cleaned(jsonLines)
    .split("\n")
    .flatMap((line, i) => (line.trim() === "" ? [] : [parsed(line, `line ${i + 1} of ${label}`)]));
}

/** Many data sets come as one JSON array. A line of JSON Lines is never one. */
function arrayIn(text: string): TrainingExample[] | undefined {
  if (!/^\s*\[\s*\{/.test(text)) return undefined;
  try {
    return JSON.parse(text);
  } catch {
    return undefined; // Reading it by lines says what is wrong.
  }
}

function cleaned(text: string): string {
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");
}

function parsed(line: string, place: string): Placed {
  let value: unknown;
  try {
    // Files that were joined end to end can have a byte order mark on any line, which trimming drops.
    value = JSON.parse(line.trim());
  } catch (cause) {
    const fault = `${place} is not JSON (${(cause as Error).message})`;
    throw new GgmlError("FORMAT", `${fault}; each line must be one whole object: ${FORMS}`, { cause });
  }
  return checked(value, place);
}

/** Other keys, such as an id, are ignored. So are null ones, which exports of tables have. */
function checked(value: unknown, place: string): Placed {
  const refuse = (fault: string): never => {
    throw new GgmlError("FORMAT", `${place} ${fault}`);
  };
  const fields = isRecord(value) ? value : refuse(`must be an object, ${FORMS}, not ${show(value)}`);
  const has = (key: string): boolean => (fields[key] ?? undefined) !== undefined;
  const string = (key: string): string =>
    typeof fields[key] === "string" ? fields[key] : refuse(`needs a string for "${key}", not ${show(fields[key])}`);

  const forms = [has("text"), has("completion"), has("messages")].filter(Boolean).length;
  if (forms !== 1) refuse(`must have just one of the forms ${FORMS}, but its keys are ${show(Object.keys(fields))}`);
  if (has("text")) return { place, example: { text: string("text") } };
  if (has("completion")) return { place, example: { prompt: string("prompt"), completion: string("completion") } };

  return { place, example: conversationOf(fields, refuse) };
}

function conversationOf(fields: Record<string, unknown>, refuse: (fault: string) => never): Conversation {
  const given = Array.isArray(fields.messages) ? fields.messages : refuse('needs an array for "messages"');
  const replies: number[] = [];
  const messages = Array.from(given, (each, i): ChatMessage => {
    const fault = messageProblem(each);
    if (fault !== undefined) refuse(`is refused: message ${i + 1} ${fault}`);
    const { weight, ...message } = each;
    if (![0, 1].includes(weight ?? 1)) refuse(`needs 0 or 1 for "weight" in message ${i + 1}, not ${show(weight)}`);
    const { role, ...said } = message;
    if (role !== "assistant" && /^\W*assistant\W*$/i.test(role.normalize("NFKC"))) {
      refuse(`has the role ${show(role)} in message ${i + 1}, which would not be learnt; write "assistant"`);
    }
    if (role !== "assistant" || weight === 0) return message;
    if (
      Object.values(said)
        .flat()
        .every((value) => value === null || value === undefined)
    ) {
      refuse(`has neither a content nor "tool_calls" to learn in message ${i + 1}`);
    }
    replies.push(i);
    return message;
  });
  if (replies.length === 0) refuse('has no message from the "assistant" to learn, with a "weight" of 1 or none');

  const variables = fields.chat_template_kwargs ?? {};
  if (!isRecord(variables)) return refuse(`needs an object for "chat_template_kwargs", not ${show(variables)}`);
  const listIn = (key: string): object[] | undefined => {
    const list = unquoted(fields[key]) ?? undefined;
    if (list === undefined || (Array.isArray(list) && list.every(isRecord))) return list;
    return refuse(`needs a list of objects for "${key}", not ${show(fields[key])}`);
  };
  // OpenAI's older format has `functions`.
  const tools = listIn("tools") ?? listIn("functions")?.map((each) => ({ type: "function", function: each }));
  return { messages, replies, variables: { ...variables, ...(tools?.length && { tools }) } };
}

/** A table cannot hold schemas that differ from row to row, so its exports have them as JSON text. */
function unquoted(value: unknown): unknown {
  try {
    return typeof value === "string" ? JSON.parse(value || "null") : value;
  } catch {
    return value;
  }
}
