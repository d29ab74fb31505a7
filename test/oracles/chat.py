"""Writes test/fixtures/chat/expected.json: what transformers makes of the templates beside it, and of a real chat.

    python test/oracles/chat.py

Each template is used with a tokenizer of test/fixtures/models, which is given the tokens that the template needs.
"""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, RepetitionPenaltyLogitsProcessor

FIXTURES = Path(__file__).parent.parent / "fixtures"
FRAMED = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{"name": "weigh", "parameters": {"unit": "kg", "cats": [1, 2]}}]


def turns(*texts, system=None):
    messages = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + messages


CHATS = [
    {"messages": turns("The cat sat"), "addGenerationPrompt": True},
    {"messages": turns(" the hat \n", "\n12 mats ", "café 🦙 a<b |>", system="Be a cat."), "addGenerationPrompt": True},
    {"messages": turns("cat\ufeff", "cat\x85", "")},
    {"messages": turns("hat", "<think>\n a mat \n</think>\n\n cat", "then", "<think>\n so\n</think>\n\n  sat")},
    {"messages": turns("cat"), "addGenerationPrompt": True, "variables": {"enable_thinking": False, "tools": TOOLS}},
]


def added(*spellings, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return [{"content": spelling, **plain, **flags} for spelling in spellings]


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
STYLES = {
    "smollm2": ("llama-tied", {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}, [], {}),
    "llama-2": ("llama-2", FRAMED, [], {}),
    "llama-3": ("llama-3", FRAMED, added("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), {}),
    "qwen3": ("llama-tied", {"eos_token": "<|im_end|>"}, added("<think>", "</think>", special=False), {}),
    "phi-3": (
        "llama-2",
        FRAMED,
        added("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", rstrip=True),
        {"normalizer": None, "pre_tokenizer": METASPACE, "post_processor": None},
    ),
}


def style(name, base, config, tokens, changes):
    definition = json.loads((FIXTURES / "models" / base / "tokenizer.json").read_text())
    tokens = [{"id": len(definition["model"]["vocab"]) + i, **token} for i, token in enumerate(tokens)]
    changes = {**changes, "added_tokens": definition["added_tokens"] + tokens}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(definition | changes)), **config)
    tokenizer.chat_template = (FIXTURES / "chat" / f"{name}.jinja").read_text()
    ids = [encode(tokenizer, chat["messages"], chat.get("addGenerationPrompt"), **chat.get("variables", {})) for chat in CHATS]
    return {"name": name, "base": base, "config": config, "changes": changes, "ids": ids}


def encode(tokenizer, messages, prompt, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=bool(prompt), return_dict=False, **variables)


def real_chat():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages, result = [], []
    for text in ["What is the capital of France?", "And of Italy?"]:
        messages.append({"role": "user", "content": text})
        prompt = encode(tokenizer, messages, True)
        reply = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :].tolist()
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
        result.append({"text": text, "prompt": prompt, "reply": reply, "content": messages[-1]["content"]})
    return result


def penalties():
    """Greedy tokens of a tiny model under a repetition penalty, and the penalty's effect on a few logits."""
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "models" / "llama-3", dtype=torch.float32)
    prompt, logits, seen = [1, 40, 41, 40, 300], [2.0, -2.0, 0.0, 3.5, -1.25], [0, 1, 1, 2]
    greedy = {
        penalty: model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40, repetition_penalty=penalty)
        for penalty in (0.5, 1.0, 1.8)
    }
    after = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([seen]), torch.tensor([logits]))[0].tolist()
    runs = [{"penalty": penalty, "tokens": tokens[0, len(prompt) :].tolist()} for penalty, tokens in greedy.items()]
    return {"prompt": prompt, "runs": runs, "logits": logits, "seen": seen, "after": after}


expected = {
    "chats": CHATS,
    "styles": [style(name, *rest) for name, rest in STYLES.items()],
    "penalties": penalties(),
    "real": real_chat(),
}
(FIXTURES / "chat" / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
