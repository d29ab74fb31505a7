// Chat messages in the shapes of OpenAI's API, and the variants of them that different templates need.

import { isRecord, show } from "../../../base/values.js";
import { GgmlError } from "../../../index.js";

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
    const problem = messageProblem(message);
    if (problem !== undefined) throw new GgmlError("ARGUMENT", `message ${i} ${problem}`);
  }
  return messages;
}

/** @internal */
export function messageProblem(message: unknown): string | undefined {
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
export function cloneJson<T>(data: T): T {
  try {
    return JSON.parse(JSON.stringify(data));
  } catch (cause) {
    throw new GgmlError("ARGUMENT", "messages and template variables must be data that JSON can hold", { cause });
  }
}

/** @internal JSON that a template sees as data. JSON.parse would lose a `1.0`, long integers and the order of keys. */
export class JsonText {
  readonly text: string;

  constructor(text: string) {
    this.text = text;
  }
}

/** @internal The text of a message's content. */
export function contentText(content: ChatMessage["content"]): string {
  return typeof content === "string" ? content : (content ?? []).map(({ text }) => text).join("");
}

/** @internal Whether a template read the data at a path in its variables, and whether it wrote that data's repr. */
export type UsageAt = (...path: (string | number)[]) => { readonly wasRead?: boolean; readonly wasPrinted?: boolean };

type MessageTransform = (message: ChatMessage) => ChatMessage;
type Fields = Readonly<Record<string, unknown>>;

const isEmpty = ({ content }: Fields): boolean => content === null || content === undefined;
const callsOf = (message: ChatMessage): Fields[] => (message.tool_calls ?? []) as Fields[];
/** OpenAI puts the name and the arguments under `function`, and some data sets leave that level out. */
const functionOf = (call: Fields): Fields => (isRecord(call.function) ? call.function : call);

const asGiven: MessageTransform = (message) => message;
const asSystem: MessageTransform = (message) =>
  message.role === "developer" ? { ...message, role: "system" } : message;
const withEmptyText: MessageTransform = (message) => (isEmpty(message) ? { ...message, content: "" } : message);
/** DeepSeek's templates write a message's calls only if its content is None. */
const withNull: MessageTransform = (message) =>
  isEmpty(message) || (message.content === "" && callsOf(message).length > 0) ? { ...message, content: null } : message;
const withPartsJoined: MessageTransform = (message) =>
  Array.isArray(message.content) ? { ...message, content: contentText(message.content) } : message;

/** Clients write `tool_calls: []` for no calls, and some templates ask only whether the key is there. */
const withoutEmptyCalls: MessageTransform = (message) => {
  const { tool_calls, ...others } = message;
  return Array.isArray(tool_calls) && tool_calls.length === 0 ? others : message;
};

/** Updates OpenAI's older form of a call and its result, and moves a refusal into the content. */
const modernized: MessageTransform = (message) => {
  const { function_call, ...others } = message;
  if (isRecord(function_call) && callsOf(message).length === 0) {
    return { ...others, tool_calls: [{ type: "function", function: function_call }] };
  }
  if (isEmpty(message) && typeof message.refusal === "string") return { ...message, content: message.refusal };
  return message.role === "function" ? { ...message, role: "tool" } : message;
};

/** gpt-oss writes a reply as messages on channels. Its template refuses those, and wants the final one's text alone. */
const withoutChannels: MessageTransform = (message) => {
  const { role, content } = message;
  if (role !== "assistant" || typeof content !== "string" || !content.includes("<|channel|>")) return message;
  const textOn = (channel: string): string | undefined =>
    content
      .split(`<|channel|>${channel}`)[1]
      ?.split("<|message|>")[1]
      ?.split(/<\|(?:end|start|channel)\|>/)[0];
  const thinking = textOn("analysis");
  return { ...(thinking !== undefined && { thinking }), ...message, content: textOn("final") ?? "" };
};

/** As transformers does: drops null fields, and gives reasoning both of the names that templates use. */
function normalized(given: ChatMessage): ChatMessage {
  const message = Object.fromEntries(Object.entries(given).filter(([, value]) => value !== null)) as ChatMessage;
  const reasoning = message.reasoning_content ?? message.thinking ?? message.reasoning;
  return reasoning === undefined ? message : { thinking: reasoning, ...message, reasoning_content: reasoning };
}

function withArguments(convert: (given: unknown) => unknown): MessageTransform {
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
 * The variants of a conversation to try on a template, in order of preference. Templates disagree on each choice.
 * @param isAdapted Starts from the variant that the model was trained on, rather than from the messages as given.
 * @internal
 */
export function* messageVariants(
  messages: readonly ChatMessage[],
  source: string,
  isAdapted: boolean,
): Generator<ChatMessage[]> {
  const knowsDeveloper = /["']developer["']/.test(source);
  const choices: MessageTransform[][] = [
    [isAdapted && source.includes("<|channel|>") ? withoutChannels : asGiven],
    isAdapted && !source.includes(".function_call") ? [modernized, asGiven] : [asGiven, modernized],
    isAdapted ? [withoutEmptyCalls] : [asGiven, withoutEmptyCalls],
    isAdapted && !knowsDeveloper ? [asSystem, asGiven] : [asGiven, asSystem],
    [...(isAdapted ? [] : [asGiven]), withObjectArguments, withTextArguments],
    [asGiven, withEmptyText, withNull],
    [asGiven, withPartsJoined],
  ];
  function* combine(
    form: readonly ChatMessage[],
    [transforms, ...others]: MessageTransform[][],
  ): Generator<ChatMessage[]> {
    if (transforms === undefined) return yield [...form];
    let hasTriedSame = false;
    for (const transform of transforms) {
      const next = form.map(transform);
      const isSame = next.every((message, i) => message === form[i]);
      if (!(isSame && hasTriedSame)) yield* combine(next, others);
      hasTriedSame ||= isSame;
    }
  }
  yield* combine(messages.map(normalized), choices);
}

/**
 * Counts the text parts, and with `countsCalls` the tool calls' arguments, that a template left out or wrote as a
 * Python repr, such as `{'on': True}`.
 * @internal
 */
export function countMisreadings(messages: readonly ChatMessage[], usageAt: UsageAt, countsCalls: boolean): number {
  const misreadings = messages.flatMap((message, i) => {
    const isMisread = (...path: (string | number)[]): boolean => {
      const { wasRead, wasPrinted } = usageAt("messages", i, ...path);
      return !wasRead || wasPrinted === true;
    };
    const parts = Array.isArray(message.content) ? message.content : [];
    const calls = countsCalls ? callsOf(message) : [];
    return [
      parts.length === 0 && usageAt("messages", i, "content").wasPrinted,
      ...parts.map((_, at) => isMisread("content", at, "text")),
      ...calls.map((call, at) =>
        isMisread("tool_calls", at, ...(isRecord(call.function) ? ["function"] : []), "arguments"),
      ),
    ];
  });
  return misreadings.filter(Boolean).length;
}
