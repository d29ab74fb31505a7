"""Writes test/fixtures/model-files: changes to the tiny models' files, with what transformers, sentence-transformers and
PEFT compute once they are made.

    pip install sentence-transformers peft && python test/oracles/model_files.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import gguf
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).parent.parent / "fixtures"
OUT = FIXTURES / "model-files"
TOKENS = [(37 * i + 11) % 300 for i in range(45)]
# How many are fed first. The rest then follow them through the cache.
FIRST = 41
STRIDE = 8
TEXTS = json.loads((FIXTURES / "embeddings" / "texts.json").read_text())["texts"][:4]
EMBEDDING, WTE, HEAD = "model.embed_tokens.weight", "transformer.wte.weight", "lm_head.weight"
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=64)


def config(model, **keys):
    return dict(model=model, files={"config.json": keys})


# A tensor is removed (None), or is a copy of another, whose rows may be reversed.
LANGUAGE = {
    "a tied Llama with a head of its own": dict(model="llama-tied", tensors={HEAD: dict(of=EMBEDDING, reversed=True)}),
    "a tied GPT-2 with a head of its own": dict(model="gpt2", tensors={HEAD: dict(of=WTE, reversed=True)}),
    "a tied Llama with a copy as its head": dict(model="llama-tied", tensors={HEAD: dict(of=EMBEDDING)}),
    "a tied Llama with only its head": dict(model="llama-tied", tensors={HEAD: dict(of=EMBEDDING), EMBEDDING: None}),
    "a tied GPT-2 with only its head": dict(model="gpt2", tensors={HEAD: dict(of=WTE), WTE: None}),
    "an untied Llama whose config says tied": config("llama-3", tie_word_embeddings=True),
    "a Qwen3 that is not causal": config("qwen3", is_causal=False),
    "a Llama that is not causal": config("llama-3", is_causal=False),
    "a GPT-2 that is not causal": config("gpt2", is_causal=False),
    "a GPT-2 with num_attention_heads": config("gpt2", num_attention_heads=1),
    "a GPT-2 with gelu_fast": config("gpt2", activation_function="gelu_fast", reorder_and_upcast_attn=True),
    "a Qwen3 with Llama's mlp_bias": config("qwen3", mlp_bias=True),
    "a Qwen2 with a window that is off": config("qwen2", sliding_window=4, layer_types=None),
    "a Llama with keys that its class does not read": config("llama-2", scale_emb=12, pretraining_tp=2, notes="mine"),
    "an empty rope_scaling beside rope_parameters": config("qwen3", rope_parameters=YARN, rope_scaling={}),
    "YaRN's original length at the top level": config("qwen3", rope_parameters=YARN, original_max_position_embeddings=16),
}

MODEL, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
PROMPTED = dict(prompts=dict(query="the cat sat: "), default_prompt_name="query")
UNNORMALIZED = json.loads((FIXTURES / "embeddings" / "bert" / "modules.json").read_text())[:2]
EMBEDDINGS = {
    "a default prompt": {MODEL: PROMPTED, POOLING: dict(pooling_mode="mean")},
    "prompts with no default": {MODEL: dict(PROMPTED, default_prompt_name=None), POOLING: dict(pooling_mode="cls")},
    **{
        f"a prompt that {mode} pooling leaves out": {MODEL: PROMPTED, POOLING: dict(pooling_mode=mode, include_prompt=False)}
        for mode in ["mean", "cls", "max", "lasttoken"]
    },
    "include_prompt with no prompt": {POOLING: dict(pooling_mode=["mean"], include_prompt=False)},
    "truncate_dim": {MODEL: dict(truncate_dim=5)},
    "no normalising": {"modules.json": UNNORMALIZED, POOLING: dict(pooling_mode="mean")},
    "a short max_seq_length": {"sentence_bert_config.json": dict(max_seq_length=6)},
    "the tanh GELU": {"config.json": dict(hidden_act="gelu_new"), "modules.json": UNNORMALIZED},
}


def changed(source, files={}, tensors={}):
    folder = Path(shutil.copytree(source, Path(tempfile.mkdtemp()) / "model"))
    for name, keys in files.items():
        values = keys if isinstance(keys, list) else {**json.loads((folder / name).read_text()), **keys}
        (folder / name).write_text(json.dumps(values))
    stored = load_file(source / "model.safetensors")
    made = {name: how and stored[how["of"]].flip([0] if how.get("reversed") else []) for name, how in tensors.items()}
    kept = {name: tensor for name, tensor in {**stored, **made}.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def logits_of(model):
    """The first token's, and those of the last token of each of the two feeds."""
    first = model(torch.tensor([TOKENS[:FIRST]]), use_cache=True)
    second = model(torch.tensor([TOKENS[FIRST:]]), cache=first.cache)
    return torch.stack([first.logits[0, 0], first.logits[0, -1], second.logits[0, -1]])[:, ::STRIDE].contiguous()


def write_adapter(name, architecture, embedding):
    """An adapter of both ends, laid out as llama.cpp's convert_lora_to_gguf.py does."""
    base = AutoModelForCausalLM.from_pretrained(FIXTURES / "models" / name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=3.0, target_modules=[embedding, "lm_head"])).eval()
    writer = gguf.GGUFWriter(OUT / f"{name}-ends.gguf", architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 3.0)
    for key, parameter in model.named_parameters():
        if "lora_" not in key:
            continue
        values = parameter.normal_(0, 0.3).detach()
        layer, factor = "output" if "lm_head" in key else "token_embd", "a" if "_A." in key else "b"
        values = values.T if (layer, factor) == ("token_embd", "a") else values
        writer.add_tensor(f"{layer}.weight.lora_{factor}", values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return logits_of(model)


torch.manual_seed(0)
torch.set_grad_enabled(False)
shutil.rmtree(OUT, ignore_errors=True)
OUT.mkdir()
expected = {}
for title, case in LANGUAGE.items():
    folder = changed(FIXTURES / "models" / case["model"], case.get("files", {}), case.get("tensors", {}))
    expected[title] = logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval())
shallow = changed(FIXTURES / "models" / "llama-3", {"config.json": dict(num_hidden_layers=1)})
expected["one layer of two"] = logits_of(AutoModelForCausalLM.from_pretrained(shallow, dtype=torch.float32).eval())
for title, files in EMBEDDINGS.items():
    model = SentenceTransformer(str(changed(FIXTURES / "embeddings" / "bert", files)))
    expected[title] = model.encode(TEXTS, convert_to_tensor=True).contiguous()
    if title == "truncate_dim":
        expected["truncate_dim, normalised"] = model.encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
for name, architecture, embedding in [("llama-3", "llama", "embed_tokens"), ("gpt2", "gpt2", "wte")]:
    expected[f"{name}-ends"] = write_adapter(name, architecture, embedding)
save_file(expected, OUT / "expected.safetensors")
cases = dict(tokens=TOKENS, first=FIRST, stride=STRIDE, texts=TEXTS, language=LANGUAGE, embeddings=EMBEDDINGS)
(OUT / "cases.json").write_text(json.dumps(cases) + "\n")
