"""The families whose MLP is a mixture of experts, in each layout that folders and GGUF files have."""

import re

from case import SIZES, Case


def config(model_type, **settings):
    return dict(model_type=model_type, **{**SIZES, **settings})


def mixtral(**settings):
    return config("mixtral", **{**dict(num_local_experts=5, num_experts_per_tok=2), **settings})


def qwen(**settings):
    usual = dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=24, norm_topk_prob=True, head_dim=20)
    return config("qwen3_moe", **{**usual, **settings})


def gpt_oss(**settings):
    rope = dict(rope_type="yarn", rope_theta=900.0, factor=4.0, original_max_position_embeddings=64)
    usual = dict(num_local_experts=5, num_experts_per_tok=2, head_dim=16, sliding_window=19, rope_parameters=rope)
    return config("gpt_oss", **{**usual, **settings})


def fuse_experts(config, tensors):
    """As transformers 5 holds them, and saves them with save_original_format=False."""
    import torch

    for name in list(tensors):
        tensor = tensors.pop(name)
        name = name.replace("block_sparse_moe", "mlp")
        if not (match := re.match(r"(.*experts)\.\d+\.(\w+)", name)):
            tensors[name] = tensor
        elif match[2] in ("w2", "down_proj"):
            count, (width, hidden) = config.get("num_local_experts") or config["num_experts"], tensor.shape
            tensors[f"{match[1]}.down_proj"] = torch.empty(count, width, hidden, dtype=tensor.dtype)
            tensors[f"{match[1]}.gate_up_proj"] = torch.empty(count, 2 * hidden, width, dtype=tensor.dtype)


def as_transformers_4(config, tensors):
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config.pop("swiglu_alpha", None)
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts", None) or config["num_experts"]


def as_mxfp4(config, tensors):
    """As OpenAI publishes it. `dequantize` only tells transformers to do without its GPU kernels."""
    import torch

    as_transformers_4(config, tensors)
    config["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"], dequantize=True)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.empty(count, outputs, inputs // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.empty(count, outputs, inputs // 32, dtype=torch.uint8)


# Large enough for gpt-oss to clamp some gates and ups at 7.
CLAMPED = {"gate_up_proj_bias": (-8, 8), "down_proj$": (-0.03, 0.03), "sinks": (-1, 3)}
MXFP4 = {"_blocks": (0, 256), "up_proj_scales": (121, 124), "down_proj_scales": (118, 121), **CLAMPED}

CASES = {
    "mixtral": Case(mixtral(), dtype="bfloat16", edit=as_transformers_4),
    "mixtral-fused-window": Case(
        mixtral(sliding_window=19, head_dim=12), edit=fuse_experts, converters={}, llama_cpp_length=19
    ),
    "qwen3-moe": Case(qwen(), dtype="bfloat16", edit=as_transformers_4),
    "qwen3-moe-fused": Case(qwen(tie_word_embeddings=True), edit=fuse_experts),
    "qwen3-moe-unnormalised": Case(
        qwen(norm_topk_prob=False, attention_bias=True, use_sliding_window=True, sliding_window=19, num_hidden_layers=2),
        refused="attention_bias",
    ),
    "qwen3-moe-dense-layers": Case(
        qwen(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]), refused="decoder_sparse_step"
    ),
    "gpt-oss": Case(gpt_oss(), dtype="bfloat16", ranges=CLAMPED),
    # llama.cpp truncates YaRN's ramp whatever the file says. The older converter has no key for it.
    "gpt-oss-published-rope": Case(
        gpt_oss(rope_parameters=None, num_hidden_layers=2),
        ranges=CLAMPED,
        converters={"0.3.38": [], "0.3.23": []},
        llama_cpp=(),
    ),
    # Only our converter writes which layers slide, and only 1.0 reads a list of them.
    "gpt-oss-layer-types": Case(
        gpt_oss(layer_types=["full_attention", "sliding_attention", "sliding_attention"]),
        ranges=CLAMPED,
        converters={},
        llama_cpp=("1.0",),
    ),
    # llama.cpp rounds the experts' inputs to 8 bits. With every expert in use, that cannot change which are chosen.
    "gpt-oss-mxfp4": Case(
        gpt_oss(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_local_experts=3, num_experts_per_tok=3),
        dtype="bfloat16",
        edit=as_mxfp4,
        ranges=MXFP4,
        llama_cpp_tolerance=5e-2,
    ),
    "gpt-oss-swiglu": Case(
        gpt_oss(swiglu_limit=1.5, swiglu_alpha=1.2, num_hidden_layers=2, attention_bias=False), refused="attention_bias"
    ),
}
