// Messages in the shapes of OpenAI's API, and the other forms of them that a template may need.

import { isRecord, show } from "../../../base/values.js";
import { GgmlError } from "../../../index.js";
import type { Rendering } from "./jinja.js";

export interface ChatTextPart {
  readonly type: "text";
  readonly text: string;
}

export interface ChatMessage {
  /** Usually "system", "developer", "user", "assistant" or "tool". */
  readonly role: string;
  /** It may be null or left out beside `tool_calls`. */
  readonly content?: string | readonly ChatTextPart[] | null;
  /** Whatever else the template reads, such as `tool_calls` and `tool_call_id`. */
  readonly [field: string]: unknown;
}

/** @internal */
export function checkMessages(messages: readonly ChatMessage[]): readonly ChatMessage[] {
  if (!Array.isArray(messages)) {
    throw new GgmlError("ARGUMENT", `expected an array of messages, { role, content }, not ${show(messages)}`);
  }
  for (const [i, message] of messages.entries()) {
    const fault = faultOfMessage(message);
    if (fault !== undefined) throw new GgmlError("ARGUMENT", `message ${i} ${fault}`);
  }
  return messages;
}

/** @internal */
export function faultOfMessage(message: unknown): string | undefined {
  const rule = `must have a role and a content, which is a string, a list of text parts, or null beside "tool_calls"`;
  if (!isRecord(message) || typeof message.role !== "string") return `${rule}, but is ${show(message)}`;
  const { role, content } = message;
  const calls = message.tool_calls ?? [];
  if (!Array.isArray(calls) || !calls.every(isRecord))
    return `needs a list of objects for "tool_calls", not ${show(calls)}`;
  if (Array.isArray(content)) {
    const at = content.findIndex((part) => !isRecord(part) || part.type !== "text" || typeof part.text !== "string");
    if (at < 0) return undefined;
    const type = content[at]?.type ?? "text";
    const what = type === "text" ? `the part ${show(content[at])}` : `a part of type ${show(type)}`;
    return `has ${what}, but only text parts are supported: { "type": "text", "text": "..." }`;
  }
  const isCall = calls.length > 0 || isRecord(message.function_call);
  const mayBeEmpty = isCall || (content === null && !/^(system|developer|user)$/.test(role));
  return typeof content === "string" || (mayBeEmpty && isEmpty(message))
    ? undefined
    : `${rule}, but is ${show(message)}`;
}

/** @internal */
export function copyOf<T>(data: T): T {
  try {
    return JSON.parse(JSON.stringify(data));
  } catch (cause) {
    throw new GgmlError("ARGUMENT", "messages and template variables must be data that JSON can hold", { cause });
  }
}

/** JSON text that a template is to see as data. JSON.parse would lose a `1.0`, long integers and the order of keys. @internal */
export class JsonText {
  readonly text: string;

  constructor(text: string) {
    this.text = text;
  }
}

type Change = (message: ChatMessage) => ChatMessage;
type Fields = Readonly<Record<string, unknown>>;

const isEmpty = ({ content }: Fields): boolean => content === null || content === undefined;
const callsOf = (message: ChatMessage): Fields[] => (message.tool_calls ?? []) as Fields[];
/** OpenAI puts the name and the arguments under `function`, and some data sets leave that level out. */
const functionOf = (call: Fields): Fields => (isRecord(call.function) ? call.function : call);

const asGiven: Change = (message) => message;
const asSystem: Change = (message) => (message.role === "developer" ? { ...message, role: "system" } : message);
const withEmptyText: Change = (message) => (isEmpty(message) ? { ...message, content: "" } : message);
/** DeepSeek's templates write a message's calls only if its content is None. */
const withNull: Change = (message) =>
  isEmpty(message) || (message.content === "" && callsOf(message).length > 0) ? { ...message, content: null } : message;
const withPartsJoined: Change = (message) =>
  Array.isArray(message.content) ? { ...message, content: message.content.map(({ text }) => text).join("") } : message;

/** Clients write `tool_calls: []` for no calls, and some templates ask only whether the key is there. */
const withoutEmptyCalls: Change = (message) => {
  const { tool_calls, ...others } = message;
  return Array.isArray(tool_calls) && tool_calls.length === 0 ? others : message;
};

/** OpenAI's older form of a call and its result, and a refusal, which it keeps apart from the content. */
const modernized: Change = (message) => {
  const { function_call, ...others } = message;
  if (isRecord(function_call) && callsOf(message).length === 0) {
    return { ...others, tool_calls: [{ type: "function", function: function_call }] };
  }
  if (isEmpty(message) && typeof message.refusal === "string") return { ...message, content: message.refusal };
  return message.role === "function" ? { ...message, role: "tool" } : message;
};

/** What transformers does to every message: null fields go, and reasoning gets both names that templates know it by. */
function normalized(given: ChatMessage): ChatMessage {
  const message = Object.fromEntries(Object.entries(given).filter(([, value]) => value !== null)) as ChatMessage;
  const reasoning = message.reasoning_content ?? message.thinking ?? message.reasoning;
  return reasoning === undefined ? message : { thinking: reasoning, ...message, reasoning_content: reasoning };
}

function withArguments(convert: (given: unknown) => unknown): Change {
  return (message) => {
    const calls = callsOf(message).map((call) => {
      const given = functionOf(call).arguments;
      const changed = { ...functionOf(call), arguments: convert(given) };
      return changed.arguments === given ? call : isRecord(call.function) ? { ...call, function: changed } : changed;
    });
    return calls.every((call, i) => call === callsOf(message)[i]) ? message : { ...message, tool_calls: calls };
  };
}

const withTextArguments = withArguments((given) => (isRecord(given) ? JSON.stringify(given) : given));
const withObjectArguments = withArguments((given) => {
  try {
    return typeof given === "string" && isRecord(JSON.parse(given || "{}")) ? new JsonText(given || "{}") : given;
  } catch {
    return given; // A model can write arguments that are not JSON, and then they stay as it wrote them.
  }
});

/**
 * The forms of a conversation to offer a template, the preferred first. Templates agree on none of these points.
 * @param isAdapted Starts from the form that the model was trained on, rather than from the one that was given.
 * @internal
 */
export function* formsOf(
  messages: readonly ChatMessage[],
  source: string,
  isAdapted: boolean,
): Generator<ChatMessage[]> {
  const knowsDeveloper = /["']developer["']/.test(source);
  const choices: Change[][] = [
    isAdapted && !source.includes(".function_call") ? [modernized, asGiven] : [asGiven, modernized],
    isAdapted ? [withoutEmptyCalls] : [asGiven, withoutEmptyCalls],
    isAdapted && !knowsDeveloper ? [asSystem, asGiven] : [asGiven, asSystem],
    [...(isAdapted ? [] : [asGiven]), withObjectArguments, withTextArguments],
    [asGiven, withEmptyText, withNull],
    [asGiven, withPartsJoined],
  ];
  function* combine(form: readonly ChatMessage[], [changes, ...others]: Change[][]): Generator<ChatMessage[]> {
    if (changes === undefined) return yield [...form];
    let wasKept = false;
    for (const change of changes) {
      const next = form.map(change);
      const isKept = next.every((message, i) => message === form[i]);
      if (!(isKept && wasKept)) yield* combine(next, others);
      wasKept ||= isKept;
    }
  }
  yield* combine(messages.map(normalized), choices);
}

/**
 * Counts the text parts, and perhaps the tool calls' arguments, that a template left out or wrote as Python would, as
 * in `{'on': True}`.
 * @internal
 */
export function countMisreadings(messages: readonly ChatMessage[], { useOf }: Rendering, countsCalls: boolean): number {
  const faults = messages.flatMap((message, i) => {
    const isMisread = (...path: (string | number)[]): boolean => {
      const { wasRead, wasPrinted } = useOf("messages", i, ...path);
      return !wasRead || wasPrinted === true;
    };
    const parts = Array.isArray(message.content) ? message.content : [];
    const calls = countsCalls ? callsOf(message) : [];
    return [
      parts.length === 0 && useOf("messages", i, "content").wasPrinted,
      ...parts.map((_, at) => isMisread("content", at, "text")),
      ...calls.map((call, at) =>
        isMisread("tool_calls", at, ...(isRecord(call.function) ? ["function"] : []), "arguments"),
      ),
    ];
  });
  return faults.filter(Boolean).length;
}
