"""The families whose layers all have attention and one MLP."""

from case import F16_GELU, SIZES, Case


def config(model_type, **settings):
    return dict(model_type=model_type, **{**SIZES, **settings})


def yarn(**settings):
    return dict(rope_type="yarn", rope_theta=300.0, factor=4.0, original_max_position_embeddings=64, **settings)


LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)

CASES = {
    "llama": Case(config("llama", head_dim=12, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)),
    "qwen2": Case(config("qwen2", rope_parameters=yarn()), dtype="bfloat16"),
    "qwen3": Case(config("qwen3", head_dim=20, tie_word_embeddings=True)),
    "gpt2": Case(
        dict(model_type="gpt2", vocab_size=304, n_embd=48, n_layer=2, n_head=4, n_positions=200, n_ctx=200)
        | dict(bos_token_id=1, eos_token_id=2),
        llama_cpp_tolerance=F16_GELU,
    ),
}
