// Messages to token ids: chooses the chat template, renders it, splits the output at the template's own control tokens,
// and encodes the text between them so that it yields no control token. Jinja is loaded on first use.
import { checkOptions, refuseArgument } from "../../../base/checks.js";
import { isRecord, show } from "../../../base/values.js";
import { GgmlError } from "../../../index.js";
import { type Segment, type Vocabulary, withPrefix } from "../vocabulary.js";
import type { CompiledTemplate } from "./jinja.js";
import { type ChatMessage, checkMessages, cloneJson, countMisreadings, messageVariants } from "./messages.js";
import { controlSplitter, type MarkedText } from "./taint.js";

export interface EncodeChatOptions {
  /** Ends with the opening of the assistant's turn, for the model to continue. The default is false. */
  readonly addGenerationPrompt?: boolean;
  /** A Jinja template to use instead of the model's, or the name of one of the model's. */
  readonly template?: string;
  /** More variables for the template, such as `enable_thinking` or `tools`. Their text is as safe as a message's. */
  readonly variables?: Readonly<Record<string, unknown>>;
  /**
   * Converts OpenAI's message shapes to those that the template expects, even where it would accept them unchanged but
   * quote JSON arguments twice, drop a tool call or not know the developer role. Chats and fine-tuning do this. The
   * default is false.
   */
  readonly adaptMessages?: boolean;
}

const MAX_TEMPLATE_LENGTH = 1_000_000;

/** @internal */
export class ChatEncoder {
  readonly #vocabulary: Vocabulary;
  readonly #controlPieces: ReadonlyMap<number, string>;
  readonly #split: (output: MarkedText) => Segment[];
  #compiled: { readonly source: string; readonly render: CompiledTemplate } | undefined;

  constructor(vocabulary: Vocabulary) {
    this.#vocabulary = vocabulary;
    this.#controlPieces = new Map([...vocabulary.controlTokens].map(([piece, token]) => [token, piece]));
    this.#split = controlSplitter(vocabulary.controlTokens);
  }

  /** The template's control tokens, and the text between them. */
  async render(messages: readonly ChatMessage[], options: EncodeChatOptions): Promise<Segment[]> {
    options = checkOptions(options, ["addGenerationPrompt", "template", "variables", "adaptMessages"]);
    const { addGenerationPrompt = false, template, variables = {}, adaptMessages = false } = options;
    if (!isRecord(variables)) throw new GgmlError("ARGUMENT", `variables go in an object, not ${show(variables)}`);
    const conversation = cloneJson(checkMessages(messages));
    const source = this.#chooseTemplate(template, Boolean(variables.tools));
    const given = { tools: null, documents: null, ...cloneJson(variables), add_generation_prompt: addGenerationPrompt };
    return this.#split(await this.#renderBest(source, conversation, given, adaptMessages));
  }

  encode(segments: readonly Segment[]): number[] {
    const tokens = segments.flatMap((part, i) =>
      typeof part === "number" ? part : this.#encodeBetween(segments[i - 1] as number, part, segments[i + 1] as number),
    );
    return withPrefix(this.#vocabulary.prefixTokens, tokens);
  }

  #chooseTemplate(template: string | undefined, hasTools: boolean): string {
    const templates = this.#vocabulary.chatTemplates;
    if (template !== undefined && typeof template !== "string") refuseArgument("template", "a string", template);
    const name = template ?? (hasTools && templates.has("tool_use") ? "tool_use" : "default");
    const source = templates.get(name) ?? (/\{[{%]/.test(name) ? name : undefined);
    if (String(source ?? name).trim() === "") {
      throw new GgmlError("FORMAT", "the chat template is empty; give a Jinja template of your own");
    }
    if (typeof source === "string" && source.length <= MAX_TEMPLATE_LENGTH) return source;
    if (source !== undefined) {
      const rule = `a string of up to ${MAX_TEMPLATE_LENGTH} characters`;
      throw new GgmlError("FORMAT", `the chat template must be ${rule}, not ${show(source)}`);
    }
    const names = [...templates.keys()].map(show).join(", ");
    const which = template === undefined && !names ? "" : ` named ${show(name)}`;
    const fix = `give a Jinja template of your own${names && `, or one of the names ${names}`}`;
    throw new GgmlError("ARGUMENT", `the model has no chat template${which}; ${fix}`);
  }

  /** Renders the first variant of the messages that the template does not misread, or else the least misread. */
  async #renderBest(
    source: string,
    conversation: readonly ChatMessage[],
    variables: object,
    isAdapted: boolean,
  ): Promise<MarkedText> {
    const { compileTemplate, TemplateRefusal } = await import("./jinja.js");
    const named = Object.fromEntries(this.#vocabulary.namedTokens.filter(([, text]) => text !== undefined));
    let best: { output: MarkedText; misreadings: number } | undefined;
    let cause: unknown;
    for (const messages of messageVariants(conversation, source, isAdapted)) {
      try {
        if (this.#compiled?.source !== source) this.#compiled = { source, render: compileTemplate(source) };
        const rendering = this.#compiled.render(named as Record<string, string>, { ...variables, messages });
        const misreadings = countMisreadings(messages, rendering.usageAt, isAdapted && source.includes("tool_calls"));
        if (misreadings === 0) return rendering.output;
        if (best === undefined || misreadings < best.misreadings) best = { output: rendering.output, misreadings };
      } catch (error) {
        // The template's own error is the most informative.
        if (cause === undefined || error instanceof TemplateRefusal) cause = error;
      }
    }
    if (best !== undefined) return best.output;
    const reason = (cause as Error).message.slice(0, 300);
    if (cause instanceof TemplateRefusal)
      throw new GgmlError("ARGUMENT", `the chat template refuses the messages: ${reason}`);
    throw new GgmlError("FORMAT", `the chat template cannot be used: ${reason}`, { cause });
  }

  /** Encodes text with its neighbouring control tokens, which may strip its spaces or decide whether it gains one. */
  #encodeBetween(before: number | undefined, text: string, after: number | undefined): number[] {
    const [left = "", right = ""] = [before, after].map((token) => this.#controlPieces.get(token as number));
    const inContext = this.#vocabulary.encode(left + text + right, true);
    const keepsBoundaries = (!left || inContext.shift() === before) && (!right || inContext.pop() === after);
    const controlsIn = (tokens: number[]): number => tokens.filter((token) => this.#controlPieces.has(token)).length;
    if (keepsBoundaries && controlsIn(inContext) === 0) return inContext;

    // The unknown token may stand for a rare character, and then plain encoding gives it too.
    const plain = this.#vocabulary.encode(text, false);
    const tokens = keepsBoundaries && controlsIn(inContext) === controlsIn(plain) ? inContext : plain;
    // Ordinary rules, such as BPE merges, can also arrive at a control token.
    return tokens.flatMap((token) => {
      const piece = this.#controlPieces.get(token);
      return piece !== undefined && text.includes(piece) ? this.#encodeByCharacter(piece) : token;
    });
  }

  #encodeByCharacter(piece: string): number[] {
    const tokens = [...piece].flatMap((char) => this.#vocabulary.encode(char, false));
    return tokens.filter((token) => !this.#controlPieces.has(token));
  }
}
