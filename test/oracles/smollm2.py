"""Writes a random model with SmolLM2-135M-Instruct's configuration (270 MB), and what transformers computes for it.

    python test/oracles/smollm2.py FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from models import PROMPT, greedy, smollm2_tokenizer, write_json

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "attention_bias": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "hidden_size": 576,
    "initializer_range": 1 / 24,
    "intermediate_size": 1536,
    "is_llama_config": True,
    "max_position_embeddings": 8192,
    "mlp_bias": False,
    "model_type": "llama",
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "pad_token_id": 2,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-05,
    "rope_interleaved": False,
    "rope_scaling": None,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 49152,
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
folder = Path(sys.argv[1])
write_json(folder / "config.json", CONFIG)
AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).save_pretrained(folder)
write_json(folder / "config.json", CONFIG)
tokenizer = smollm2_tokenizer()
tokenizer.save(str(folder / "tokenizer.json"))
specials = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False, **specials})

model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokens, rows = torch.randint(CONFIG["vocab_size"], (150,)), [0, 1, 127, 128, 149]
save_file({"logits": model(tokens[None]).logits[0, rows].contiguous()}, folder / "expected.safetensors")
continuation = greedy(model, tokenizer.encode(PROMPT).ids, 32)
write_json(folder / "expected.json", {"tokens": tokens.tolist(), "rows": rows, "prompt": PROMPT, "greedy": continuation})
