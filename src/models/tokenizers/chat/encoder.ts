// From messages to token ids.

import { checkOptions } from "../../../base/checks.js";
import { isRecord, show } from "../../../base/values.js";
import { GgmlError } from "../../../index.js";
import type { Vocabulary } from "../tokenizer.js";
import { withOpening } from "../vocabulary.js";
import type { Render } from "./jinja.js";
import { type ChatMessage, checkMessages, copyOf, countMisreadings, formsOf } from "./messages.js";
import { controlSplitter, type Text } from "./taint.js";

export interface EncodeChatOptions {
  /** Ends with the opening of the assistant's turn, for the model to continue. The default is false. */
  readonly addGenerationPrompt?: boolean;
  /** A Jinja template to use instead of the model's, or the name of one of the model's. */
  readonly template?: string;
  /** More variables for the template, such as `enable_thinking` or `tools`. Their text is as safe as a message's. */
  readonly variables?: Readonly<Record<string, unknown>>;
  /**
   * Fits OpenAI's shapes to the template even where it accepts them as they are, but would quote JSON arguments a second
   * time, leave out a tool call, or not know a developer's message. Chats and fine-tuning do this. The default is false.
   */
  readonly adaptMessages?: boolean;
}

const LONGEST_TEMPLATE = 1_000_000;

/** @internal */
export class ChatEncoder {
  readonly #vocabulary: Vocabulary;
  readonly #spellings: ReadonlyMap<number, string>;
  readonly #split: (output: Text) => (string | number)[];
  #last: { readonly source: string; readonly render: Render } | undefined;

  constructor(vocabulary: Vocabulary) {
    this.#vocabulary = vocabulary;
    this.#spellings = new Map([...vocabulary.chat.controls].map(([spelling, token]) => [token, spelling]));
    this.#split = controlSplitter(vocabulary.chat.controls);
  }

  /** The template's control tokens, and the text between them. */
  async layOut(messages: readonly ChatMessage[], options: EncodeChatOptions): Promise<(string | number)[]> {
    options = checkOptions(options, ["addGenerationPrompt", "template", "variables", "adaptMessages"]);
    const { addGenerationPrompt = false, template, variables = {}, adaptMessages = false } = options;
    if (!isRecord(variables)) throw new GgmlError("ARGUMENT", `variables go in an object, not ${show(variables)}`);
    const conversation = copyOf(checkMessages(messages));
    const source = this.#choose(template, Boolean(variables.tools));
    const given = { tools: null, documents: null, ...copyOf(variables), add_generation_prompt: addGenerationPrompt };
    return this.#split(await this.#render(source, conversation, given, adaptMessages));
  }

  encode(parts: readonly (string | number)[]): number[] {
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
    if (String(source ?? name).trim() === "") {
      throw new GgmlError("FORMAT", "the chat template is empty; give a Jinja template of your own");
    }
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

  /** Renders the first form of the messages that the template reads well, or else the one that it reads best. */
  async #render(
    source: string,
    conversation: readonly ChatMessage[],
    variables: object,
    isAdapted: boolean,
  ): Promise<Text> {
    const { compileTemplate, Refusal } = await import("./jinja.js");
    const named = Object.fromEntries(this.#vocabulary.chat.namedTokens.filter(([, text]) => text !== undefined));
    let best: { output: Text; misreadings: number } | undefined;
    let cause: unknown;
    for (const messages of formsOf(conversation, source, isAdapted)) {
      try {
        if (this.#last?.source !== source) this.#last = { source, render: compileTemplate(source) };
        const rendering = this.#last.render(named as Record<string, string>, { ...variables, messages });
        const misreadings = countMisreadings(messages, rendering, isAdapted && source.includes("tool_calls"));
        if (misreadings === 0) return rendering.output;
        if (best === undefined || misreadings < best.misreadings) best = { output: rendering.output, misreadings };
      } catch (error) {
        // The template's own words say most.
        if (cause === undefined || error instanceof Refusal) cause = error;
      }
    }
    if (best !== undefined) return best.output;
    const reason = (cause as Error).message.slice(0, 300);
    if (cause instanceof Refusal) throw new GgmlError("ARGUMENT", `the chat template refuses the messages: ${reason}`);
    throw new GgmlError("FORMAT", `the chat template cannot be used: ${reason}`, { cause });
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
