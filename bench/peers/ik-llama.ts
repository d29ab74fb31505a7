// ik_llama.cpp, a fork of llama.cpp with CPU kernels of its own. The two export the same symbols, so never load both.
import { join } from "node:path";
import koffi from "koffi";
import type { Sequence, SequenceOptions } from "../sequence.js";
import { ikLlamaLibraries } from "./builds.js";
import type { Pointer } from "./ggml-library.js";
import { bytes, captureLog, LAST, words } from "./llama-common.js";

const library = koffi.load(join(ikLlamaLibraries(), "libllama.so"));

// These name only the fields that we set. The log must confirm those of the context.
koffi.struct("llama_model_params", {
  before: words(38),
  vocab_only: "bool",
  use_mmap: "bool",
  checks: bytes(2),
  repack_tensors: "bool",
  between: bytes(2),
  merge_qkv: "bool",
  experts: bytes(3),
  flash_attn: "bool",
  after: words(1),
});
koffi.struct("llama_context_params", {
  seed: "uint32_t",
  n_ctx: "uint32_t",
  batches: words(3),
  n_threads: "uint32_t",
  n_threads_batch: "uint32_t",
  before: words(28),
  outputs: bytes(3),
  flash_attn: "bool",
  between: bytes(10),
  fused_up_gate: "bool",
  flags: bytes(5),
  after: words(14),
});
koffi.struct("llama_batch", {
  n_tokens: "int32_t",
  token: "int32_t *",
  ...Object.fromEntries(["embd", "pos", "n_seq_id", "seq_id", "logits"].map((name) => [name, "void *"])),
  all_pos_0: "int32_t",
  all_pos_1: "int32_t",
  all_seq_id: "int32_t",
});

const ik = {
  init: library.func("void llama_backend_init()"),
  setLogger: library.func("void llama_log_set(void *, void *)"),
  modelDefaults: library.func("llama_model_params llama_model_default_params()"),
  loadModel: library.func("void *llama_model_load_from_file(const char *, llama_model_params)"),
  tokenCount: library.func("int32_t llama_n_vocab(void *)"),
  contextDefaults: library.func("llama_context_params llama_context_default_params()"),
  newContext: library.func("void *llama_init_from_model(void *, llama_context_params)"),
  threadsOf: library.func("uint32_t llama_n_threads_batch(void *)"),
  forget: library.func("bool llama_kv_cache_seq_rm(void *, int32_t, int32_t, int32_t)"),
  decode: library.func("int32_t llama_decode(void *, llama_batch)"),
  logitsOf: library.func("void *llama_get_logits_ith(void *, int32_t)"),
  save: library.func("size_t llama_state_seq_save_file(void *, const char *, int32_t, void *, size_t)"),
  restore: library.func("size_t llama_state_seq_load_file(void *, const char *, int32_t, void *, size_t, void *)"),
};

const { log, check } = captureLog("ik_llama.cpp", ik.setLogger);
ik.init();

export function openIkLlama({ path, contextLength, threads, switches }: SequenceOptions): Sequence {
  const [repack_tensors, merge_qkv, flash_attn, fused_up_gate] = (
    ["repack", "merged QKV", "flash", "fused up-gate"] as const
  ).map((name) => switches.includes(name));
  log.text = "";
  // As with its own -rtr, weights are repacked in place, and so cannot be mapped.
  const loading = { ...ik.modelDefaults(), repack_tensors, use_mmap: !repack_tensors, merge_qkv, flash_attn };
  const model: Pointer = check(ik.loadModel(path, loading), `cannot load ${path}`);
  const isRepacked = /Repacked \d+ tensors/.test(log.text);
  const settings = { n_ctx: contextLength, n_threads: threads, n_threads_batch: threads, flash_attn, fused_up_gate };
  const context: Pointer = check(ik.newContext(model, { ...ik.contextDefaults(), ...settings }), "has no context");
  check(ik.threadsOf(context) === threads, "has not taken the thread count");
  for (const [name, isOn] of Object.entries({ flash_attn, fused_up_gate }))
    check(new RegExp(`\\b${name} *= ${Number(isOn)}`).test(log.text), `has not set ${name}`);

  let length = 0;
  return {
    way: switches.filter((name) => name !== "repack" || isRepacked).join(", "),
    feed(tokens) {
      const status = ik.decode(context, { n_tokens: tokens.length, token: tokens, all_pos_0: length, all_pos_1: 1 });
      check(status === 0, `failed with status ${status}`);
      length += tokens.length;
    },
    logits: () => koffi.decode(ik.logitsOf(context, LAST), "float", ik.tokenCount(model)),
    truncate(kept) {
      check(ik.forget(context, 0, kept, LAST), "cannot truncate its cache");
      length = kept;
    },
    state: {
      save: (file) => check(ik.save(context, file, 0, null, 0), `cannot write ${file}`),
      restore: (file) => check(ik.restore(context, file, 0, null, 0, new BigUint64Array(1)), `cannot read ${file}`),
    },
  };
}
