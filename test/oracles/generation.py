"""Records what transformers generates under a model's own settings, among tied logits, and with a sliding window.

    python test/oracles/generation.py
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

MODELS = Path(__file__).parent.parent / "fixtures" / "models"
PROMPT = [1, 70, 71, 72]


def greedy_runs():
    model = AutoModelForCausalLM.from_pretrained(MODELS / "llama-3", dtype=torch.float32)

    def run(settings, prompt=PROMPT):
        settings = {"do_sample": False, "max_new_tokens": 24, **settings}
        config = GenerationConfig(**{"eos_token_id": 2, "pad_token_id": 0, **settings})
        ids = torch.tensor([prompt])
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
        return {"settings": settings, "prompt": prompt, "tokens": tokens[0, len(prompt) :].tolist()}

    plain = run({})["tokens"]
    forced = run({"forced_bos_token_id": 9}, [1])["tokens"]
    return [
        run({}),
        run({"do_sample": True, "top_k": 1}),
        run({"repetition_penalty": 1.8}),
        run({"repetition_penalty": 0.2}),
        run({"repetition_penalty": 0.2, "no_repeat_ngram_size": 2}),
        run({"suppress_tokens": [plain[1], plain[4]]}),
        run({"begin_suppress_tokens": [plain[0]]}),
        run({"bad_words_ids": [plain[2:5], [plain[0], plain[2]]]}),
        run({"sequence_bias": [[[plain[1], 50], 30.0], [[51], 1.5]], "repetition_penalty": 1.2}),
        run({"eos_token_id": plain[2], "min_new_tokens": 2}),
        run({"eos_token_id": plain[2], "min_new_tokens": 3}),
        run({"eos_token_id": plain[2], "min_length": 6}),
        run({"eos_token_id": plain[2], "min_length": 7}),
        run({"forced_bos_token_id": 9, "begin_suppress_tokens": [forced[1]]}, [1]),
    ]


def ties():
    cases = []
    for logits in [[0.0] * 5, [1.0, 0.0, 1.0, 2.0, 1.0, 0.0], [3.0, 3.0, -1.0, 3.0, 3.0]]:
        for k, p, least in [(0, 0.3, 0), (0, 0.4, 0), (0, 0.7, 0), (0, 0, 0), (2, 1, 0), (2, 0.5, 0), (0, 1, 1), (0, 0.9, 0.3)]:
            scores = torch.tensor([logits])
            for warper in [TopKLogitsWarper(k or 9), TopPLogitsWarper(p), MinPLogitsWarper(least)]:
                scores = warper(None, scores)
            kept = scores[0].isfinite().nonzero().flatten().tolist()
            cases.append({"logits": logits, "options": {"topK": k, "topP": p, "minP": least}, "kept": kept})
    return cases


def windowed():
    sliding = dict(use_sliding_window=True, sliding_window=4, layer_types=["sliding_attention"] * 2)
    model = AutoModelForCausalLM.from_pretrained(MODELS / "qwen3", dtype=torch.float32, **sliding)
    ids = torch.tensor([[(37 * i) % 300 + 5 for i in range(45)]])
    with torch.no_grad():
        result = model(ids, labels=ids)
    return {"tokens": ids[0].tolist(), "firstLogits": result.logits[0, :, 0].tolist(), "loss": result.loss.item()}


expected = {"runs": greedy_runs(), "ties": ties(), "windowed": windowed()}
(MODELS / "generation.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
