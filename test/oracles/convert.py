"""Puts tiny Llama, GPT-2, Qwen2 and Qwen3 models in a folder, each with a prompt's ids and transformers' last logits.

    python test/oracles/convert.py FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer, Qwen3Config

FIXTURES = Path(__file__).parent.parent / "fixtures" / "models"
OUT = Path(sys.argv[1])
PROMPT = "The cat sat on 12 mats, and THE other cat's hat is 1234567 or café 🦙; then  the cat sat on the mat"
SIZES = dict(
    vocab_size=320,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
)
YARN = dict(rope_type="yarn", rope_theta=1000.0, factor=4.0, original_max_position_embeddings=64)


def write_qwen(name, config, dtype, shard_size):
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases start at 0 and norms at 1, which would hide one that was lost.
        for key, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in key else 0.0, 0.2)
    model.to(dtype).save_pretrained(OUT / name, max_shard_size=shard_size)
    bpe = json.loads((FIXTURES / "gpt2" / "tokenizer.json").read_text())["model"]
    Qwen2Tokenizer(vocab=bpe["vocab"], merges=[tuple(pair) for pair in bpe["merges"]]).save_pretrained(OUT / name)


torch.manual_seed(0)
for name in ["gpt2", "llama-2", "llama-3", "llama-tied"]:
    shutil.copytree(FIXTURES / name, OUT / name)
write_qwen("qwen2", Qwen2Config(**SIZES, rope_parameters=YARN), torch.bfloat16, "60KB")
write_qwen("qwen3", Qwen3Config(**SIZES, head_dim=32, tie_word_embeddings=True), torch.float32, "1GB")
write_qwen("qwen3-bidirectional", Qwen3Config(**SIZES, head_dim=32, is_causal=False), torch.float32, "1GB")

own_head = shutil.copytree(FIXTURES / "llama-tied", OUT / "llama-own-head") / "model.safetensors"
stored = load_file(FIXTURES / "llama-tied" / "model.safetensors")
save_file({**stored, "lm_head.weight": stored["model.embed_tokens.weight"].flip(0)}, own_head, metadata={"format": "pt"})

for folder in OUT.iterdir():
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0, -1]
    (folder / "expected.json").write_text(json.dumps(dict(prompt=PROMPT, ids=ids, logits=logits.tolist())))
