"""Writes to stdout the f32 logits that llama.cpp gives for every token, with an f32 cache and no flash attention.

    python llama_logits.py FOLDER/libllama.so MODEL.gguf TOKEN... [--pooled=SIZE]

With --pooled, it writes an embedder's vector or a classifier's logits instead.
"""

import ctypes as c
import sys

F32, F16, AUTO, DISABLED = 0, 1, -1, 0


class Params(c.Structure):
    """Large enough for either struct of parameters. Their layouts change, so we find fields by their defaults."""

    _fields_ = [("words", c.c_int32 * 128)]

    def replace(self, defaults, values):
        start = next(i for i in range(64) if self.words[i : i + len(defaults)] == defaults)
        self.words[start : start + len(values)] = values


class Batch(c.Structure):
    _fields_ = [("count", c.c_int32), ("tokens", c.c_void_p), ("unused", c.c_void_p * 4), ("logits", c.c_char_p)]


def call(name, returns, *args):
    function = getattr(library, name)
    function.restype = returns
    result = function(*args)
    if returns is c.c_void_p:
        return c.c_void_p(result) if result else sys.exit(f"{name} failed")
    return result


pooled = int(sys.argv.pop().split("=")[1]) if sys.argv[-1].startswith("--pooled=") else 0
library, tokens = c.CDLL(sys.argv[1]), [int(token) for token in sys.argv[3:]]
call("llama_backend_init", None)
loading = call("llama_model_default_params", Params)
# Its first field lists the devices to offload to: none.
no_devices = c.c_void_p()
c.c_void_p.from_buffer(loading).value = c.addressof(no_devices)
model = call("llama_model_load_from_file", c.c_void_p, sys.argv[2].encode(), loading)

settings = call("llama_context_default_params", Params)
# A context of 0 is the model's own length, by which llama.cpp chooses LongRoPE's factors.
settings.words[0] = 0
# The kinds of RoPE scaling, pooling, attention and flash attention; then the types of the keys and values.
settings.replace([AUTO] * 4, [AUTO, AUTO, AUTO, DISABLED])
settings.replace([0, 0, F16, F16], [0, 0, F32, F32])
context = call("llama_init_from_model", c.c_void_p, model, settings)
call("llama_set_n_threads", None, context, 1, 1)
call("llama_set_embeddings", None, context, c.c_bool(pooled > 0))

ids = (c.c_int32 * len(tokens))(*tokens)
if call("llama_decode", c.c_int32, context, Batch(len(tokens), c.addressof(ids), logits=b"\1" * len(tokens))) != 0:
    sys.exit("llama_decode failed")
if pooled:
    sys.stdout.buffer.write(c.string_at(call("llama_get_embeddings_seq", c.c_void_p, context, 0), 4 * pooled))
    sys.exit()
size = call("llama_vocab_n_tokens", c.c_int32, call("llama_model_get_vocab", c.c_void_p, model))
sys.stdout.buffer.write(c.string_at(call("llama_get_logits", c.c_void_p, context), 4 * size * len(tokens)))
