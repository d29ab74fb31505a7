"""Writes test/fixtures/lora: random adapters for the tiny models, written by gguf-py, with PEFT's logits and gradients.

    pip install peft && python test/oracles/lora.py
"""

import json
import shutil
from pathlib import Path

import gguf
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

MODELS = Path(__file__).parent.parent / "fixtures" / "models"
OUT = MODELS.parent / "lora"
RANK, ALPHA = 2, 3.0
PAIRS = [("The cat sat on", " the mat, and then"), ("12 or", " 123 hats")]


def in_gguf_order(config, layer, b):
    """Llama's GGUF files interleave the two halves of each head of Q and K."""
    heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(layer.split(".")[-1])
    if config.model_type != "llama" or heads is None:
        return b
    return b.reshape(getattr(config, heads), 2, -1, RANK).transpose(1, 2).reshape(b.shape)


def completion_loss(model, tokenizer):
    """The mean over the completions' tokens, each followed by the end token."""
    total, count = 0.0, 0
    for prompt, completion in PAIRS:
        ids = tokenizer.encode(prompt + completion).ids + [model.config.eos_token_id]
        skipped = len(tokenizer.encode(prompt).ids)
        labels = [-100] * skipped + ids[skipped:]
        total += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * (len(ids) - skipped)
        count += len(ids) - skipped
    return total / count


def write(name, architecture, targets):
    base = AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(MODELS / name / "tokenizer.json"))
    expected = {"pairs": PAIRS}
    if base.config.eos_token_id is not None:
        expected["completionLoss"] = completion_loss(base, tokenizer)
    settings = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets, init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    model = get_peft_model(base, settings).eval()
    tokens = torch.randint(base.config.vocab_size, (1, 21))
    result = model(tokens, labels=tokens)
    result.loss.backward()

    (OUT / name).mkdir(parents=True)
    writer = gguf.GGUFWriter(OUT / name / "adapter.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, ALPHA)
    names = gguf.get_tensor_name_map(architecture, base.config.num_hidden_layers)
    arrays = {"logits": result.logits[0, [0, 20]].detach()}
    for key, parameter in model.named_parameters():
        if ".lora_" not in key:
            continue
        module, factor = key.removeprefix("base_model.model.").split(".lora_")
        layer, factor = names.get_name(module), factor[0].lower()
        ordered = lambda tensor: in_gguf_order(base.config, layer, tensor) if factor == "b" else tensor
        writer.add_tensor(f"{layer}.weight.lora_{factor}", ordered(parameter.detach()).numpy())
        arrays[f"{layer}.weight.lora_{factor}"] = ordered(parameter.grad)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file({key: array.contiguous() for key, array in arrays.items()}, OUT / name / "expected.safetensors")
    expected.update(tokens=tokens[0].tolist(), rows=[0, 20], loss=result.loss.item())
    (OUT / name / "expected.json").write_text(json.dumps(expected) + "\n")


torch.manual_seed(0)
shutil.rmtree(OUT, ignore_errors=True)
write("llama-3", gguf.MODEL_ARCH.LLAMA, "all-linear")
write("qwen3", gguf.MODEL_ARCH.QWEN3, ["k_proj", "v_proj", "up_proj"])
write("gpt2", gguf.MODEL_ARCH.GPT2, "all-linear")
