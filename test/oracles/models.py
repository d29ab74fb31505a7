"""Writes test/fixtures/models: tiny random models, and what transformers computes for them and for two real ones.

    python test/oracles/models.py
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3Config,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

OUT = Path(__file__).parent.parent / "fixtures" / "models"
VOCABULARY = 320
PROMPT = "The cat sat on 12 mats"
# Odd characters are in the corpus so that merges across them exist, and a wrong split changes the ids.
CORPUS = ["The cat sat on the mat, and then the other cat's hat is 12 or 123.", "a ²² b ½½ \ufeff! \x85! café"] * 4
TEXTS = [
    PROMPT,
    "",
    " the  cat\n\n\tand\r\n",
    "THE CAT'S hat's 1234567",
    "\ufeffThe \ufeff! cat \x85! a\x85\x85b",
    "a ²² b ½½ ٣٤",
    "café 🦙 日本語 \ufffd",
]
# The rows whose logits are kept: the first, both sides of each chunk's edge, and the last.
ROWS = [0, 1, 7, 8, 31, 32, 39, 40, 127, 128, 149]


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=True) + "\n")


def byte_level_tokenizer(specials, *splitters, use_regex=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    if splitters:
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def with_start_token(tokenizer, spelling):
    specials = [(spelling, tokenizer.token_to_id(spelling))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{spelling} $A", special_tokens=specials)
    return tokenizer


def smollm2_tokenizer():
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return byte_level_tokenizer(specials, pre_tokenizers.Digits(individual_digits=True))


def llama3_tokenizer():
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    splitter = pre_tokenizers.Split(Regex(words), "isolated")
    return with_start_token(byte_level_tokenizer(["<pad>", "<s>", "</s>"], splitter, use_regex=False), "<s>")


def llama2_tokenizer():
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "▁"), ("▁", "a")]
    specials = ["<unk>", "<s>", "</s>"]
    pieces = specials + [f"<0x{byte:02X}>" for byte in range(256)] + list("▁Tacehmnost12")
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return with_start_token(tokenizer, "<s>")


def greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[-count:]


def write_tiny(name, model, tokenizer, dtype, edit_config=lambda config: None):
    # The usual initialisation leaves biases at 0, norms at 1 and attention flat, which would hide most mistakes.
    for key, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and key.endswith("weight")
        parameter.copy_((torch.randn_like(parameter) * 0.2 + is_scale).to(dtype))
    folder = OUT / name
    model.to(dtype).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    edit_config(config)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(VOCABULARY, (ROWS[-1] + 1,))
    save_file({"logits": model(tokens[None]).logits[0, ROWS].contiguous()}, folder / "expected.safetensors")
    prompt = tokenizer.encode(PROMPT).ids
    continuation = greedy(model, prompt, 16)
    encoded = [tokenizer.encode(text).ids for text in TEXTS]
    expected = {
        "tokens": tokens.tolist(),
        "rows": ROWS,
        "prompt": PROMPT,
        "greedy": continuation,
        "text": tokenizer.decode(prompt + continuation),
        "texts": [{"text": text, "ids": ids, "decoded": tokenizer.decode(ids)} for text, ids in zip(TEXTS, encoded)],
    }
    write_json(folder / "expected.json", expected)


def tiny_llama(**settings):
    shape = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=160, **{**shape, **settings}))


def spell_rope_as_in_version_4(config):
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}


def write_tiny_models():
    rope = {"rope_type": "default", "rope_theta": 100000.0}
    model = tiny_llama(tie_word_embeddings=True, rope_parameters=rope, rms_norm_eps=1e-5)
    write_tiny("llama-tied", model, smollm2_tokenizer(), torch.bfloat16)

    # Its head size is not width / heads, and the rows of its down projection are not whole blocks.
    rope = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    rope["original_max_position_embeddings"] = 64
    model = tiny_llama(rope_parameters=rope, head_dim=16, intermediate_size=40, attention_bias=True, mlp_bias=True)
    write_tiny("llama-3", model, llama3_tokenizer(), torch.float16)

    rope = {"rope_type": "linear", "rope_theta": 2000.0, "factor": 4.0}
    model = tiny_llama(rope_parameters=rope, num_key_value_heads=4, num_hidden_layers=1)
    write_tiny("llama-2", model, llama2_tokenizer(), torch.float16, spell_rope_as_in_version_4)

    config = GPT2Config(vocab_size=VOCABULARY, n_positions=160, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    write_tiny("gpt2", GPT2LMHeadModel(config), byte_level_tokenizer(["<|endoftext|>"]), torch.float32)


def write_tiny_qwens():
    torch.manual_seed(1)
    shape = dict(vocab_size=VOCABULARY, max_position_embeddings=160, hidden_size=32, intermediate_size=64)
    shape.update(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    yarn = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=40)
    configs = {
        "qwen2": Qwen2Config(**shape, rope_parameters=yarn),
        "qwen3": Qwen3Config(**shape, head_dim=16, tie_word_embeddings=True),
    }
    for name, config in configs.items():
        write_tiny(name, AutoModelForCausalLM.from_config(config), smollm2_tokenizer(), torch.bfloat16)


def write_sampling():
    logits = torch.randn(1, 24) * 2
    cases = []
    for temperature, k, p, least in [(1, 0, 1, 0), (0.7, 5, 1, 0), (1.5, 0, 0.6, 0), (1, 0, 1, 0.2), (2, 12, 0.8, 0.3)]:
        scores = TemperatureLogitsWarper(float(temperature))(None, logits)
        for warper in [TopKLogitsWarper(k or 24), TopPLogitsWarper(p), MinPLogitsWarper(least)]:
            scores = warper(None, scores)
        options = {"temperature": temperature, "topK": k, "topP": p, "minP": least}
        cases.append({"options": options, "probabilities": scores.softmax(-1)[0].tolist()})
    write_json(OUT / "sampling.json", {"logits": logits[0].tolist(), "cases": cases})


def write_real(folder, name):
    prompt, stride = "The capital of France is", 17
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in SmolLM2's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_pretrained(name))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.encode(prompt)
    continuation = greedy(model, tokens, 32)
    rows = [0, len(tokens) - 1, 20, len(tokens) + 31]
    logits = model(torch.tensor([tokens + continuation])).logits[0, rows, ::stride]
    (OUT / folder).mkdir()
    save_file({"logits": logits.contiguous()}, OUT / folder / "expected.safetensors")
    expected = {
        "tokens": tokens + continuation,
        "rows": rows,
        "stride": stride,
        "prompt": prompt,
        "greedy": continuation,
        "text": tokenizer.decode(tokens + continuation),
        "texts": [{"text": text, "ids": tokenizer.encode(text), "decoded": text} for text in TEXTS],
    }
    write_json(OUT / folder / "expected.json", expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(OUT, ignore_errors=True)
    write_tiny_models()
    write_sampling()
    write_tiny_qwens()
    write_real("real-gpt2", "openai-community/gpt2")
    write_real("real-smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    write_real("real-pythia", "EleutherAI/pythia-70m")
