// From messages to token ids.

import { isRecord, show } from "../../../base/values.js";
import { GgmlError } from "../../../index.js";
import { checkOptions } from "../../checks.js";
import { withOpening } from "../literals.js";
import type { Vocabulary } from "../tokenizer.js";
import { Marks } from "./marks.js";

export interface ChatMessage {
  /** Usually "system", "user" or "assistant". */
  readonly role: string;
  readonly content: string;
  /** Whatever else the template reads, such as `tool_calls`. */
  readonly [field: string]: unknown;
}

export interface EncodeChatOptions {
  /** Ends with the opening of the assistant's turn, for the model to continue. The default is false. */
  readonly addGenerationPrompt?: boolean;
  /** A Jinja template to use instead of the model's, or the name of one of the model's. */
  readonly template?: string;
  /** More variables for the template, such as `enable_thinking` or `tools`. Their text is as safe as a message's. */
  readonly variables?: Readonly<Record<string, unknown>>;
}

const LONGEST_TEMPLATE = 1_000_000;

/** @internal */
export class ChatEncoder {
  readonly #vocabulary: Vocabulary;
  readonly #spellings: ReadonlyMap<number, string>;
  readonly #marks: Marks;
  #last: { readonly source: string; readonly render: (variables: Record<string, unknown>) => string } | undefined;

  constructor(vocabulary: Vocabulary) {
    this.#vocabulary = vocabulary;
    this.#spellings = new Map([...vocabulary.chat.controls].map(([spelling, token]) => [token, spelling]));
    this.#marks = new Marks(vocabulary.chat.controls);
  }

  async encode(messages: readonly ChatMessage[], options: EncodeChatOptions): Promise<number[]> {
    options = checkOptions(options, ["addGenerationPrompt", "template", "variables"]);
    const { addGenerationPrompt = false, template, variables = {} } = options;
    if (!isRecord(variables)) throw new GgmlError("ARGUMENT", `variables go in an object, not ${show(variables)}`);
    const given = copyOf({ ...variables, messages: checkMessages(messages) });
    const source = this.#choose(template, Boolean(variables.tools));
    const named = this.#vocabulary.chat.namedTokens.map(([name, text]) => [name, text && this.#marks.hide(text)]);
    const defaults = { ...Object.fromEntries(named), tools: null, documents: null };
    const output = await this.#render(source, { ...defaults, ...given, add_generation_prompt: addGenerationPrompt });

    const parts = this.#marks.parts(output);
    const tokens = parts.flatMap((part, i) =>
      typeof part === "number" ? part : this.#between(parts[i - 1] as number, part, parts[i + 1] as number),
    );
    return withOpening(this.#vocabulary.opening, tokens);
  }

  #choose(template: string | undefined, hasTools: boolean): string {
    const { templates } = this.#vocabulary.chat;
    if (template !== undefined && typeof template !== "string") {
      throw new GgmlError("ARGUMENT", `template must be a string, not ${show(template)}`);
    }
    const name = template ?? (hasTools && templates.has("tool_use") ? "tool_use" : "default");
    const source = templates.get(name) ?? (/\{[{%]/.test(name) ? name : undefined);
    if (typeof source === "string" && source.length <= LONGEST_TEMPLATE) return source;
    if (source !== undefined) {
      const rule = `a string of up to ${LONGEST_TEMPLATE} characters`;
      throw new GgmlError("FORMAT", `the chat template must be ${rule}, not ${show(source)}`);
    }
    const names = [...templates.keys()].map(show).join(", ");
    const which = template === undefined && !names ? "" : ` named ${show(name)}`;
    const fix = `give a Jinja template of your own${names && `, or one of the names ${names}`}`;
    throw new GgmlError("ARGUMENT", `the model has no chat template${which}; ${fix}`);
  }

  async #render(source: string, variables: Record<string, unknown>): Promise<string> {
    const { compileTemplate, Refusal } = await import("./jinja.js");
    try {
      if (this.#last?.source !== source) this.#last = { source, render: compileTemplate(source, this.#marks) };
      return this.#last.render(variables);
    } catch (error) {
      // The error is not kept as the cause, because it may hold marks, which must stay secret.
      const reason = this.#marks.reveal(error instanceof Error ? error.message : String(error)).slice(0, 300);
      if (error instanceof Refusal)
        throw new GgmlError("ARGUMENT", `the chat template refuses the messages: ${reason}`);
      throw new GgmlError("FORMAT", `the chat template cannot be used: ${reason}`);
    }
  }

  /** The tokens of the text between two control tokens, which may take its spaces, or decide whether it gains one. */
  #between(before: number | undefined, text: string, after: number | undefined): number[] {
    const [left = "", right = ""] = [before, after].map((token) => this.#spellings.get(token as number));
    const framed = this.#vocabulary.encode(left + text + right, true);
    const isFramed = (!left || framed.shift() === before) && (!right || framed.pop() === after);
    const controlsIn = (tokens: number[]): number => tokens.filter((token) => this.#spellings.has(token)).length;
    if (isFramed && controlsIn(framed) === 0) return framed;

    // The unknown token may stand for a rare character, and then plain encoding gives it too.
    const plain = this.#vocabulary.encode(text, false);
    const tokens = isFramed && controlsIn(framed) === controlsIn(plain) ? framed : plain;
    // A vocabulary can also reach a control token by its ordinary rules, as by merging.
    return tokens.flatMap((token) => {
      const spelling = this.#spellings.get(token);
      return spelling !== undefined && text.includes(spelling) ? this.#spellOut(spelling) : token;
    });
  }

  #spellOut(spelling: string): number[] {
    const tokens = [...spelling].flatMap((char) => this.#vocabulary.encode(char, false));
    return tokens.filter((token) => !this.#spellings.has(token));
  }
}

/** @internal */
export function checkMessages(messages: readonly ChatMessage[]): readonly ChatMessage[] {
  if (!Array.isArray(messages)) {
    throw new GgmlError("ARGUMENT", `expected an array of messages, { role, content }, not ${show(messages)}`);
  }
  const index = messages.findIndex(
    (message) => !isRecord(message) || typeof message.role !== "string" || typeof message.content !== "string",
  );
  if (index < 0) return messages;
  const fault = `message ${index} must have a role and a content, both strings, but is ${show(messages[index])}`;
  throw new GgmlError("ARGUMENT", fault);
}

/** @internal */
export function copyOf<T>(data: T): T {
  try {
    return JSON.parse(JSON.stringify(data));
  } catch (cause) {
    throw new GgmlError("ARGUMENT", "messages and template variables must be data that JSON can hold", { cause });
  }
}
