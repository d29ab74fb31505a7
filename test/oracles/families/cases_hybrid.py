"""The families in which only some layers have attention, and the others a recurrence or a convolution."""

import re

from case import SIZES, Case

LINEAR, FULL = "linear_attention", "full_attention"
# Slow decays, so that a token is still felt far away and a lost state shows.
SLOW_DECAY = {r"A_log": (-4.0, 0.5), r"dt_bias": (-2.0, 1.0)}
# Rows of these lengths can be quantised.
WHOLE_BLOCKS = dict(hidden_size=64, num_attention_heads=4)
NO_MTP = {"0.3.38": ["--no-mtp"], "0.3.23": []}


def qwen35(model_type="qwen3_5_text", **settings):
    rope = dict(rope_type="default", rope_theta=700.0, mrope_section=[2, 2, 1])
    sizes = dict(
        head_dim=40,
        rope_parameters=rope,
        linear_num_key_heads=3,
        linear_num_value_heads=12,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_conv_kernel_dim=5,
        full_attention_interval=3,
    )
    return dict(model_type=model_type, **{**SIZES, **sizes, **settings})


def qwen35_moe(**settings):
    experts = dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=32, shared_expert_intermediate_size=96)
    config = qwen35("qwen3_5_moe_text", **experts, **settings)
    del config["intermediate_size"]
    return config


def with_vision(model_type, text):
    tower = dict(depth=1, hidden_size=8, intermediate_size=12, num_heads=2, out_hidden_size=48, num_position_embeddings=4)
    ids = dict(image_token_id=300, video_token_id=301, vision_start_token_id=302, vision_end_token_id=303)
    return dict(model_type=model_type, text_config=text, vision_config=tower | dict(patch_size=2), **ids)


def with_mtp(config, tensors):
    """A layer for multi-token prediction, as the published checkpoints have."""
    import torch

    text = config["text_config"]
    text["mtp_num_hidden_layers"] = 1
    layer = f"model.language_model.layers.{text['layer_types'].index(FULL)}."
    tensors.update({name.replace(layer, "mtp.layers.0."): t for name, t in tensors.items() if name.startswith(layer)})
    width, dtype = text["hidden_size"], tensors[layer + "input_layernorm.weight"].dtype
    tensors["mtp.fc.weight"] = torch.zeros(width, 2 * width, dtype=dtype)
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        tensors[f"mtp.{norm}.weight"] = torch.zeros(width, dtype=dtype)


def with_stacked_experts(config, tensors):
    """As published: the MTP layer has a tensor for each expert, and the others one for all."""
    import torch

    with_mtp(config, tensors)
    count = config["text_config"]["num_experts"]
    for prefix in {m[1] for name in tensors if (m := re.match(r"(model\..*\.experts)\.0\.", name))}:
        stack = lambda part: torch.stack([tensors.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(count)])
        tensors[f"{prefix}.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], 1)
        tensors[f"{prefix}.down_proj"] = stack("down")


def qwen_case(config, converters=NO_MTP, **options):
    return Case(config, ranges=SLOW_DECAY, converters=converters, **options)


def lfm2(model_type="lfm2", **settings):
    sizes = dict(conv_L_cache=4, norm_eps=1e-3, layer_types=["conv", FULL, "conv"])
    return dict(model_type=model_type, **{**SIZES, **sizes, **settings})


def lfm2_moe(**settings):
    experts = dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=32, num_dense_layers=1)
    return lfm2("lfm2_moe", **experts, **settings)


def as_first_lfm2(config, tensors):
    """The keys of the first published checkpoints."""
    del config["layer_types"]
    config["block_ff_dim"] = config.pop("intermediate_size")
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]


MULTIPLIERS = dict(embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=1.7)


def granite4(**settings):
    sizes = dict(
        layer_types=[LINEAR, FULL, LINEAR],
        mamba_n_heads=24,
        mamba_n_groups=3,
        mamba_d_state=16,
        mamba_d_conv=5,
        mamba_chunk_size=32,
        num_attention_heads=8,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=56,
        rms_norm_eps=1e-3,
    )
    return dict(model_type="granitemoehybrid", **{**SIZES, **MULTIPLIERS, **sizes, **settings})


def old_layer_types(config):
    """The names in published checkpoints. llama.cpp's converter knows no others."""
    config["layer_types"] = [{LINEAR: "mamba", FULL: "attention"}.get(kind, kind) for kind in config["layer_types"]]


def as_published_granite(config, tensors):
    old_layer_types(config)
    del config["time_step_limit"]
    config.update(rope_theta=config.pop("rope_parameters")["rope_theta"], rope_scaling=None)


def granite_case(config, **options):
    return Case(config, ranges=SLOW_DECAY, edit_for_converter=old_layer_types, **options)


GRANITE_EXPERTS = dict(num_local_experts=7, num_experts_per_tok=3, intermediate_size=32)
GRANITE_ROPE = dict(position_embedding_type="rope", rope_parameters=dict(rope_type="default", rope_theta=700.0))
# In llama.cpp, these sections would leave some pairs of a text token unrotated.
UNEVEN_SECTIONS = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, mrope_section=[6, 2, 2])

CASES = {
    "qwen35": qwen_case(qwen35()),
    "qwen35-multimodal": qwen_case(
        with_vision("qwen3_5", qwen35(full_attention_interval=2, linear_num_value_heads=3, tie_word_embeddings=True))
        | dict(tie_word_embeddings=True),
        auto_class="AutoModelForImageTextToText",
        dtype="bfloat16",
        edit=with_mtp,
        converters={"0.3.38": [], "0.3.23": []},
    ),
    "qwen35-irregular": qwen_case(
        qwen35(
            layer_types=[FULL, LINEAR, LINEAR],
            rope_parameters=dict(rope_theta=300.0, partial_rotary_factor=0.5, **UNEVEN_SECTIONS),
        ),
        converters={"0.3.38": ["--no-mtp", "--fuse-qkv"]},
        llama_cpp=("1.0",),
    ),
    "qwen35-wide-values": qwen_case(
        qwen35(linear_value_head_dim=14, attention_bias=True, rms_norm_eps=1e-3),
        refused="attention_bias|linear_value_head_dim",
    ),
    "qwen35-moe": qwen_case(qwen35_moe(**WHOLE_BLOCKS)),
    "qwen35-moe-multimodal": qwen_case(
        with_vision("qwen3_5_moe", qwen35_moe(full_attention_interval=2)),
        auto_class="AutoModelForImageTextToText",
        edit=with_stacked_experts,
        converters={"0.3.38": ["--fuse-gate-up-exps"]},
    ),
    "lfm2": Case(lfm2(block_multiple_of=8, block_ffn_dim_multiplier=1.3)),
    "lfm2-published": Case(
        lfm2(layer_types=None, full_attn_idxs=[0, 2], block_auto_adjust_ff_dim=False, tie_word_embeddings=False),
        dtype="bfloat16",
        edit=as_first_lfm2,
    ),
    "lfm2-biases": Case(lfm2(conv_bias=True, head_dim=10, block_multiple_of=8), refused="conv_bias|head_dim"),
    "lfm2-attention": Case(lfm2(layer_types=None, block_multiple_of=8), refused="layer_types"),
    "lfm2-moe": Case(lfm2_moe(**WHOLE_BLOCKS, conv_L_cache=5, intermediate_size=96)),
    "lfm2-moe-scaled": Case(
        lfm2_moe(use_expert_bias=False, norm_topk_prob=False, routed_scaling_factor=1.5),
        refused="norm_topk_prob|routed_scaling_factor",
    ),
    "granite": Case(dict(model_type="granite", **SIZES, **MULTIPLIERS, attention_bias=True, mlp_bias=True)),
    "granite-moe": Case(dict(model_type="granitemoe", **SIZES | MULTIPLIERS | GRANITE_EXPERTS)),
    "granite4": granite_case(granite4()),
    "granite4-moe": granite_case(
        granite4(
            **GRANITE_EXPERTS | WHOLE_BLOCKS,
            shared_intermediate_size=96,
            mamba_n_heads=16,
            mamba_d_state=4,
            layer_types=[LINEAR, LINEAR, FULL],
            mamba_n_groups=1,
            position_embedding_type="nope",
            tie_word_embeddings=True,
        ),
        dtype="bfloat16",
        edit=as_published_granite,
    ),
    # llama.cpp's converter turns RoPE off in any model with a Mamba layer.
    "granite4-rope": granite_case(granite4(**GRANITE_ROPE, attention_bias=True), converters={}),
    "granite4-attention": granite_case(granite4(**GRANITE_ROPE, layer_types=[FULL] * 3), edit=as_published_granite),
    "granite4-attention-moe": granite_case(granite4(**GRANITE_ROPE, **GRANITE_EXPERTS, layer_types=[FULL] * 3)),
    "granite4-wide": granite_case(
        granite4(mamba_expand=3, mamba_conv_bias=False, mamba_proj_bias=True, time_step_limit=[0.1, 0.9]),
        refused="mamba_expand|mamba_conv_bias|mamba_proj_bias|time_step_limit",
    ),
}
