// The messages, and the form that sends one.
import type { Chat, Generation, GenerationSummary, LanguageModel } from "ggml-ts/models";
import { byId, counted, element } from "../dom.js";
import { showError, wasStopped } from "../errors.js";
import { rateText, showSpeed } from "../speeds.js";
import type { Workbench } from "../workbench.js";

/** A model with no template seldom ends by itself. */
const LONGEST_CONTINUATION = 128;

const ENDINGS: Record<GenerationSummary["reason"], string> = {
  end: "Done",
  stop: "Done",
  length: "Reached the limit",
  context: "The context is full, so start a new chat",
  interrupted: "Stopped",
};

const log = byId("log");
const form = byId<HTMLFormElement>("compose");
const field = byId<HTMLTextAreaElement>("message");
const [send, stop, newChat] = ["send", "stop", "new-chat"].map((id) => byId<HTMLButtonElement>(id));
export const status = byId("chat-status");
export const failure = byId("chat-error");

/** Who answers. Without a chat, the model continues each message as plain text. */
interface Partner {
  readonly workbench: Workbench;
  readonly model: LanguageModel;
  readonly chat: Chat | undefined;
}

function addMessage(kind: "user" | "reply", text: string): HTMLElement {
  const message = log.appendChild(element("div", text));
  message.className = kind;
  log.scrollTop = log.scrollHeight;
  return message;
}

/** Follows the text down, unless the reader has scrolled up. */
function extend(message: HTMLElement, text: string): void {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  message.append(text);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

export class Conversation {
  #partner: Partner | undefined;
  #replying: AbortController | undefined;

  constructor() {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#partner && !this.#replying) void this.#send(this.#partner);
    });
    field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    stop.addEventListener("click", () => {
      this.#replying?.abort();
      field.focus();
    });
    newChat.addEventListener("click", () => {
      if (this.#partner?.chat) this.#partner.chat.messages = [];
      this.begin(this.#partner);
      field.focus();
    });
  }

  /** Starts afresh, with a partner or with none. A reply that is being written is stopped. */
  begin(partner: Partner | undefined): void {
    this.#replying?.abort();
    this.#replying = undefined;
    this.#partner = partner;
    log.replaceChildren();
    const plain = partner?.chat ? "" : " It has no chat template, so it continues your text.";
    status.textContent = partner ? `The ${partner.model.architecture} model is ready.${plain}` : "";
    failure.textContent = "";
    this.#showState();
  }

  #showState(): void {
    const isReplying = this.#replying !== undefined;
    field.disabled = this.#partner === undefined;
    send.disabled = newChat.disabled = field.disabled || isReplying;
    stop.disabled = !isReplying;
    // A screen reader should hear the whole reply, and not every token.
    log.ariaBusy = status.ariaBusy = String(isReplying);
  }

  async #send(partner: Partner): Promise<void> {
    const text = field.value;
    this.#replying = new AbortController();
    this.#showState();
    field.value = failure.textContent = "";
    field.focus();
    status.textContent = "Reading the prompt…";
    const [question, reply] = [addMessage("user", text), addMessage("reply", "")];
    try {
      const stream = (signal: AbortSignal): Promise<GenerationSummary> => this.#stream(partner, text, reply, signal);
      const summary = await partner.workbench.run(stream, this.#replying.signal);
      if (partner !== this.#partner) return;
      this.#showSummary(partner, summary);
    } catch (error) {
      if (partner !== this.#partner) return;
      status.textContent = "";
      showError(failure, "The model cannot reply", error);
      if (reply.textContent === "") {
        // The chat has not kept the message, so it goes back to where it can be sent again.
        question.remove();
        reply.remove();
        field.value ||= text;
      }
    }
    this.#replying = undefined;
    this.#showState();
  }

  async #stream(partner: Partner, text: string, reply: HTMLElement, signal: AbortSignal): Promise<GenerationSummary> {
    const generation: Generation =
      partner.chat?.send(text, { signal }) ?? partner.model.generate(text, { signal, maxTokens: LONGEST_CONTINUATION });
    let [tokens, firstAt] = [0, 0];
    try {
      for await (const piece of generation) {
        extend(reply, piece.text);
        if (tokens++ === 0) firstAt = performance.now();
        else if (!signal.aborted) {
          status.textContent = `Writing ${rateText(tokens - 1, (performance.now() - firstAt) / 1000)} tokens a second…`;
        }
      }
    } catch (error) {
      if (!wasStopped(error) || tokens === 0) throw error;
    }
    return generation.summary;
  }

  #showSummary({ workbench }: Partner, { reason, generatedTokens, prefill, decode }: GenerationSummary): void {
    showSpeed(workbench.device.info, "prompt", prefill.tokens, prefill.seconds);
    showSpeed(workbench.device.info, "reply", decode.tokens, decode.seconds);
    const speed = decode.seconds > 0 ? `, at ${rateText(decode.tokens, decode.seconds)} tokens a second` : "";
    status.textContent = `${ENDINGS[reason]}: ${counted(generatedTokens, "token")}${speed}.`;
  }
}
