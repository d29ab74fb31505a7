// llama.cpp, with 512-token batches and a thread pool that stays hot.
import { join } from "node:path";
import koffi from "koffi";
import type { Sequence, SequenceOptions } from "../sequence.js";
import { cpu, folder, newPool, type Pointer } from "./ggml-library.js";
import { bytes, captureLog, LAST, words } from "./llama-common.js";

const library = koffi.load(join(folder, "libllama.so"));

// These name only the fields that we set, whose effect the log must confirm.
koffi.struct("llama_model_params", {
  before: words(18),
  vocab_only: "bool",
  check_tensors: "bool",
  use_extra_bufts: "bool",
  after: bytes(5),
});
koffi.struct("llama_context_params", {
  n_ctx: "uint32_t",
  before: words(12),
  flash_attn_type: "int32_t",
  after: words(30),
});
koffi.struct("llama_batch", {
  n_tokens: "int32_t",
  token: "int32_t *",
  ...Object.fromEntries(["embd", "pos", "n_seq_id", "seq_id"].map((name) => [name, "void *"])),
  logits: "int8_t *",
});

const llama = {
  setLogger: library.func("void llama_log_set(void *, void *)"),
  modelDefaults: library.func("llama_model_params llama_model_default_params()"),
  loadModel: library.func("void *llama_model_load_from_file(const char *, llama_model_params)"),
  freeModel: library.func("void llama_model_free(void *)"),
  vocabularyOf: library.func("void *llama_model_get_vocab(void *)"),
  tokenCount: library.func("int32_t llama_vocab_n_tokens(void *)"),
  contextDefaults: library.func("llama_context_params llama_context_default_params()"),
  newContext: library.func("void *llama_init_from_model(void *, llama_context_params)"),
  freeContext: library.func("void llama_free(void *)"),
  setThreads: library.func("void llama_set_n_threads(void *, int32_t, int32_t)"),
  attachPool: library.func("void llama_attach_threadpool(void *, void *, void *)"),
  memoryOf: library.func("void *llama_get_memory(void *)"),
  forget: library.func("bool llama_memory_seq_rm(void *, int32_t, int32_t, int32_t)"),
  decode: library.func("int32_t llama_decode(void *, llama_batch)"),
  logitsOf: library.func("void *llama_get_logits_ith(void *, int32_t)"),
  save: library.func("size_t llama_state_seq_save_file(void *, const char *, int32_t, void *, size_t)"),
  restore: library.func("size_t llama_state_seq_load_file(void *, const char *, int32_t, void *, size_t, void *)"),
};

const { log, check } = captureLog("llama.cpp", llama.setLogger);

export class LlamaSession implements Sequence {
  readonly way: string;
  readonly state = {
    save: (file: string): void =>
      check(llama.save(this.#context, file, 0, new Int32Array(1), 0), `cannot write ${file}`),
    restore: (file: string): void =>
      check(llama.restore(this.#context, file, 0, new Int32Array(1), 0, new BigUint64Array(1)), `cannot read ${file}`),
  };
  readonly #model: Pointer;
  readonly #context: Pointer;
  readonly #pool: Pointer;
  readonly #vocabularySize: number;

  constructor({ path, contextLength, threads, switches }: SequenceOptions) {
    const [repacks, flash] = [switches.includes("repack"), switches.includes("flash")];
    log.text = "";
    const loading = { ...llama.modelDefaults(), use_extra_bufts: repacks };
    this.#model = check(llama.loadModel(path, loading), `cannot load ${path}`);
    const isRepacked = /(CPU_REPACK|AMX) model buffer/.test(log.text);
    this.way = switches.filter((name) => name !== "repack" || isRepacked).join(", ");
    check(repacks || !isRepacked, "has repacked its weights unasked");
    this.#vocabularySize = llama.tokenCount(llama.vocabularyOf(this.#model));
    const settings = { ...llama.contextDefaults(), n_ctx: contextLength, flash_attn_type: Number(flash) };
    this.#context = check(llama.newContext(this.#model, settings), "cannot make a context");
    check(/flash_attn += (en|dis)abled/.exec(log.text)?.[1] === (flash ? "en" : "dis"), "has not set flash attention");

    this.#pool = newPool(threads);
    llama.setThreads(this.#context, threads, threads);
    llama.attachPool(this.#context, this.#pool, this.#pool);
  }

  /** Appends tokens. Logits are computed for the last, or for all of them. */
  feed(tokens: ArrayLike<number>, logits: "last" | "all" = "last"): void {
    const wanted = logits === "all" ? new Int8Array(tokens.length).fill(1) : null;
    const status = llama.decode(this.#context, { n_tokens: tokens.length, token: tokens, logits: wanted });
    check(status === 0, `failed with status ${status}`);
  }

  /** A copy of the logits of one token of the last `feed`. */
  logits(index = LAST): Float32Array {
    return koffi.decode(llama.logitsOf(this.#context, index), "float", this.#vocabularySize);
  }

  truncate(length: number): void {
    check(llama.forget(llama.memoryOf(this.#context), 0, length, LAST), "cannot truncate its cache");
  }

  rest(): void {
    cpu.pausePool(this.#pool);
  }

  dispose(): void {
    llama.freeContext(this.#context);
    llama.freeModel(this.#model);
    cpu.freePool(this.#pool);
  }
}
