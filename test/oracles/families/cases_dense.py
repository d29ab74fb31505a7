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


def multimodal(model_type, text, vision=None, **settings):
    """Its placeholder tokens lie past those of the prompt."""
    tower = dict(hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4)
    towers = dict(vision_config=tower | vision) if vision is not None else {}
    return dict(model_type=model_type, text_config=text, **towers, **settings)


def as_version_4(config, tensors):
    """RoPE's settings as most published checkpoints spell them."""
    rope = config.pop("rope_parameters")
    for key in ["rope_theta", "partial_rotary_factor"]:
        if key in rope:
            config[key] = rope.pop(key)
    rope.pop("original_max_position_embeddings", None)
    kind = rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}


def longrope(pairs, **settings):
    factors = dict(short_factor=[1 + i / 8 for i in range(pairs)], long_factor=[1.5 + i * i for i in range(pairs)])
    return dict(rope_type="longrope", rope_theta=700.0, **factors, **settings)


def ministral3(**rope):
    rope = yarn(**dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3) | rope)
    return config("ministral3", head_dim=20, rope_parameters=rope)


def gemma3(**settings):
    return config("gemma3_text", **dict(intermediate_size=56, head_dim=20, query_pre_attn_scalar=20) | settings)


def as_gemma3_4b(config, tensors):
    """The larger Gemma 3 models leave out whatever is a default, and name only the scaling of RoPE."""
    text = config["text_config"]
    for key in ["rope_parameters", "layer_types", "_sliding_window_pattern", "rms_norm_eps", "hidden_activation"]:
        del text[key]
    text["rope_scaling"] = dict(rope_type="linear", factor=8.0)
    del text["tie_word_embeddings"], config["tie_word_embeddings"]


def as_gemma3_1b(config, tensors):
    del config["rope_parameters"], config["layer_types"], config["_sliding_window_pattern"]
    config.update(rope_theta=9000.0, rope_local_base_freq=150.0, rope_scaling=None, sliding_window_pattern=2)


def gemma4(layers, model_type="gemma4_text", **settings):
    """`layers` has an s for each sliding layer, and an f for each full one."""
    rope = dict(
        sliding_attention=dict(rope_type="default", rope_theta=200.0),
        full_attention=dict(rope_type="proportional", rope_theta=5000.0, partial_rotary_factor=0.25),
    )
    kinds = [dict(s="sliding_attention", f="full_attention")[kind] for kind in layers]
    sizes = dict(head_dim=12, global_head_dim=28, intermediate_size=40, num_hidden_layers=len(layers), sliding_window=21)
    return config(model_type, layer_types=kinds, rope_parameters=rope, **sizes | settings)


def as_published_gemma4(config, tensors):
    """They name the full layers' sizes directly, and layers that share a cache still store keys' and values' weights."""
    text = config["text_config"]
    full = next(iter(text.pop("per_layer_config").values()))
    text.update(global_head_dim=full["head_dim"], num_global_key_value_heads=full.get("num_key_value_heads"))
    kinds = text["layer_types"]
    for layer in range(len(kinds) - text["num_kv_shared_layers"], len(kinds)):
        for part in ["k_proj", "v_proj", "k_norm"]:
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            tensors[name.format(layer)] = tensors[name.format(kinds.index(kinds[layer]))]


# Gemma 4 does not scale its scores, so its trained norms of queries and keys are small.
GEMMA4 = dict(ranges={"[qk]_norm": (0.3, 0.8)}, llama_cpp_tolerance=F16_GELU)


def as_pythia(config, tensors):
    rope = config.pop("rope_parameters")
    config.update(rotary_pct=rope["partial_rotary_factor"], rotary_emb_base=int(rope["rope_theta"]))
    tensors["gpt_neox.layers.0.attention.masked_bias"] = tensors["gpt_neox.final_layer_norm.bias"][0]


def gpt_neox(**settings):
    sizes = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    return dict(model_type="gpt_neox", **sizes | settings)


def keep_rotary_pct(config):
    """The converter needs that key, which transformers now renames if it knows the model's type."""
    config["model_type"] = "unknown"


CASES = {
    "llama": Case(config("llama", head_dim=12, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)),
    "qwen2": Case(config("qwen2", rope_parameters=yarn()), dtype="bfloat16"),
    "qwen3": Case(config("qwen3", head_dim=20, tie_word_embeddings=True)),
    "gpt2": Case(
        dict(model_type="gpt2", vocab_size=304, n_embd=48, n_layer=2, n_head=4, n_positions=200, n_ctx=200)
        | dict(bos_token_id=1, eos_token_id=2),
        llama_cpp_tolerance=F16_GELU,
    ),
    # llama.cpp has no window for these two families, and its converter does not write Mistral's.
    "mistral": Case(
        config("mistral", head_dim=10, sliding_window=37), dtype="bfloat16", edit=as_version_4, llama_cpp_length=37
    ),
    "phi3": Case(
        config("phi3", num_key_value_heads=6, sliding_window=29),
        edit=as_version_4,
        llama_cpp_length=29,
        converter_keeps_window=True,
    ),
    "phi4-mini": Case(
        config(
            "phi3",
            hidden_size=96,
            num_hidden_layers=2,
            original_max_position_embeddings=46,
            rope_parameters=longrope(6, partial_rotary_factor=0.75),
            sliding_window=512,
            tie_word_embeddings=True,
        ),
        edit=as_version_4,
        short_length=46,
    ),
    "ministral": Case(
        config("ministral", head_dim=10, sliding_window=19, layer_types=["full_attention"] + 2 * ["sliding_attention"]),
        edit=lambda config, tensors: config.update(model_type="mistral"),
        converters={},
        llama_cpp_length=19,
    ),
    "ministral3": Case(ministral3(mscale_all_dim=0.6, beta_fast=8.0, beta_slow=2.0)),
    "ministral3-multimodal": Case(
        multimodal("mistral3", ministral3(), dict(model_type="pixtral", head_dim=4), image_token_index=301),
        auto_class="AutoModelForImageTextToText",
    ),
    "smollm3": Case(config("smollm3", num_hidden_layers=5)),
    "smollm3-window": Case(
        config("smollm3", no_rope_layers=[1, 0, 1], use_sliding_window=True, sliding_window=25, mlp_bias=True),
        refused="no_rope_layers",
    ),
    "gemma3": Case(gemma3(num_hidden_layers=7, num_key_value_heads=1, sliding_window=33), llama_cpp_tolerance=F16_GELU),
    "gemma3-multimodal": Case(
        multimodal("gemma3", gemma3(num_hidden_layers=6, sliding_window=17), {}, mm_tokens_per_image=1)
        | dict(image_token_index=301, boi_token_index=302, eoi_token_index=303),
        auto_class="AutoModelForImageTextToText",
        dtype="bfloat16",
        edit=as_gemma3_4b,
        llama_cpp_tolerance=F16_GELU,
    ),
    # llama.cpp's converter writes neither the pattern nor the scale.
    "gemma3-pattern": Case(
        gemma3(sliding_window=9, query_pre_attn_scalar=7, final_logit_softcapping=2.5, tie_word_embeddings=False),
        edit=as_gemma3_1b,
        converters={},
        llama_cpp_tolerance=F16_GELU,
    ),
    # As E2B and E4B, 12B and 31B, and 26B-A4B.
    "gemma4-per-layer": Case(
        multimodal(
            "gemma4",
            gemma4("ssfsf", num_kv_shared_layers=2, use_double_wide_mlp=True, final_logit_softcapping=3.0)
            | dict(hidden_size_per_layer_input=14, vocab_size_per_layer_input=304, max_position_embeddings=1024),
        ),
        length=640,
        auto_class="AutoModelForImageTextToText",
        dtype="bfloat16",
        edit=as_published_gemma4,
        **GEMMA4,
    ),
    "gemma4-unified": Case(
        multimodal(
            "gemma4_unified",
            gemma4("ssf", "gemma4_unified_text", attention_k_eq_v=True, num_global_key_value_heads=1),
        ),
        auto_class="AutoModelForImageTextToText",
        edit=as_published_gemma4,
        **GEMMA4,
    ),
    "gemma4-moe": Case(
        gemma4("sf", attention_k_eq_v=True, num_global_key_value_heads=3, hidden_size_per_layer_input=0)
        | dict(enable_moe_block=True, num_experts=7, top_k_experts=3, moe_intermediate_size=20),
        **GEMMA4,
    ),
    # llama.cpp computes Pythia's exact GELU with tanh, and its converter writes no base for RoPE.
    "gpt-neox": Case(
        gpt_neox(num_attention_heads=3), edit=as_pythia, edit_for_converter=keep_rotary_pct, llama_cpp_tolerance=F16_GELU
    ),
    "gpt-neox-sequential": Case(
        gpt_neox(num_attention_heads=4, use_parallel_residual=False, hidden_act="gelu_fast")
        | dict(rope_parameters=dict(rope_type="default", rope_theta=400.0, partial_rotary_factor=0.5)),
        converters={},
        llama_cpp_tolerance=F16_GELU,
    ),
}
