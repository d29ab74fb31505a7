// llama.cpp at its best: repacked weights, flash attention, 512-token batches and a thread pool that stays hot.
import { join } from "node:path";
import koffi from "koffi";
import { folder, ggml, type Pointer, type Variant } from "./ggml-library.js";

const VERSION = "v0.4.0";
const registry = koffi.load(join(folder, `libggml.${VERSION}.so`));
const library = koffi.load(join(folder, `libllama.${VERSION}.so`));

// The package has no headers. These name only the fields that we set, whose effect the log must confirm.
const words = (count: number): ReturnType<typeof koffi.array> => koffi.array("uint32_t", count);
koffi.struct("llama_model_params", { defaults: words(20) });
koffi.struct("llama_context_params", {
  n_ctx: "uint32_t",
  before: words(12),
  flash_attn_type: "int32_t",
  after: words(26),
});
koffi.struct("llama_batch", {
  n_tokens: "int32_t",
  token: "int32_t *",
  ...Object.fromEntries(["embd", "pos", "n_seq_id", "seq_id"].map((name) => [name, "void *"])),
  logits: "int8_t *",
});

const loadBackend = registry.func("void *ggml_backend_load(const char *)");
const unloadBackend = registry.func("void ggml_backend_unload(void *)");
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
};

const FLASH_ATTENTION_ON = 1;
const LAST = -1;
/** More than `struct ggml_threadpool_params` takes. */
const POOL_PARAMS_BYTES = 4096;

let log = "";
const keep = (_level: number, text: string): void => {
  log += text;
};
llama.setLogger(koffi.register(keep, "logger *"), null);

function check<T>(outcome: T, fault: string): T {
  if (!outcome) throw new Error(`llama.cpp ${fault}; its log ends:\n${log.slice(-1000)}`);
  return outcome;
}

/** A model with one sequence of tokens. Dispose of one before opening the next, since it chooses the CPU variant. */
export class LlamaSession {
  readonly version = VERSION;
  readonly #variant: Variant;
  readonly #backend: Pointer;
  readonly #model: Pointer;
  readonly #context: Pointer;
  readonly #pool: Pointer;
  readonly #vocabularySize: number;

  constructor(variant: Variant, path: string, contextLength: number, threads: number) {
    log = "";
    this.#variant = variant;
    this.#backend = check(loadBackend(join(folder, `libggml-cpu-${variant.name}.so`)), `lacks ${variant.name}`);
    this.#model = check(llama.loadModel(path, llama.modelDefaults()), `cannot load ${path}`);
    this.#vocabularySize = llama.tokenCount(llama.vocabularyOf(this.#model));
    const settings = { ...llama.contextDefaults(), n_ctx: contextLength, flash_attn_type: FLASH_ATTENTION_ON };
    this.#context = check(llama.newContext(this.#model, settings), "cannot make a context");
    check(/flash_attn += enabled/.test(log), "has not enabled flash attention");

    const poolParams = new Uint8Array(POOL_PARAMS_BYTES);
    ggml.initPoolParams(poolParams, threads);
    this.#pool = variant.newPool(poolParams);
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

  /** Stops the threads from spinning until the next `feed`. */
  rest(): void {
    this.#variant.pausePool(this.#pool);
  }

  dispose(): void {
    llama.freeContext(this.#context);
    llama.freeModel(this.#model);
    this.#variant.freePool(this.#pool);
    unloadBackend(this.#backend);
  }
}
