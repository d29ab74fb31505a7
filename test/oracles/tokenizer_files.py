"""Writes test/fixtures/tokenizers/cases.json: the ids that AutoTokenizer gives for edited copies of the tiny tokenizers.

    pip install sentencepiece protobuf && python test/oracles/tokenizer_files.py

With arguments of the form CLASS:MODEL, it prints instead what each tokenizer gives for a JSON array of texts on standard input.
"""

import base64
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import transformers


def places(tokenizer, text):
    """Each of a text's own tokens as its start, end and word, with offsets in UTF-16 units."""
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    units = lambda offset: len(text[:offset].encode("utf-16-le")) // 2
    return " ".join(f"{units(a)}-{units(b)}:{word}" for (a, b), word in zip(encoding["offset_mapping"], encoding.word_ids()))


def pair(tokenizer, first, second, limit):
    encoding = tokenizer([(first, second)], truncation="longest_first", max_length=limit, return_token_type_ids=True)
    return " ".join(f"{token}:{kind}" for token, kind in zip(encoding["input_ids"][0], encoding["token_type_ids"][0]))


if len(sys.argv) > 1:
    texts, results = json.load(sys.stdin), {}
    for loader, name in (argument.split(":") for argument in sys.argv[1:]):
        tokenizer = getattr(transformers, loader).from_pretrained(name)
        results[name] = {
            "ids": tokenizer(texts)["input_ids"],
            "places": [places(tokenizer, text) for text in texts],
            "pairs": [pair(tokenizer, text, texts[i - 1], 8 + i % 13) for i, text in enumerate(texts)],
        }
    json.dump(results, sys.stdout)
    sys.exit()

from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

FIXTURES = Path(__file__).parent.parent / "fixtures"
BERT = "embeddings/bert"
TEXTS = [
    "",
    "The cat's hat is 12 or 123.",
    "  the  cat\n\tsat ",
    "<s>the cat</s> a<unk>at <pad>",
    "<|im_start|> a<|im_end|>\nthe<|endoftext|>",
    "a <think> the<think>cat <THINK>  <tool> at",
    "[CLS] Café cafe\u0301 [MASK] hat[SEP]",
    "ΟΔΟΣ Σ 中文 ｶﾞｷ ﾊﾟ ① ﬁ 🦙",
    "a\u0085\ufeff<think>\u0085\ufeffa\u200d ▁a ²½--a",
    "a" * 101,
]
PLACED = "The <think> cafe\u0301's  ﬁ中🦙ｶﾞ 12"


def definition(base):
    return json.loads((FIXTURES / base / "tokenizer.json").read_text())


def unigram():
    """A tokenizer.json like XLM-R's, whose charsmap has a few rules of its own."""
    rules = {"ｶ": "カ", "ｷ": "キ", "ﾞ": "\u3099", "ｶﾞ": "ガ", "①": "1", "ﬁ": "fi", "e\u0301": "é", "\t": " ", "\ufeff": " "}
    points = lambda text: " ".join(f"{ord(char):X}" for char in text)
    written = io.BytesIO()
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as table:
        table.write("".join(f"{points(old)}\t{points(new)}\n" for old, new in rules.items()))
        table.flush()
        SentencePieceTrainer.train(
            sentence_iterator=iter(["The cat sat on the mat, and the café's hat is 12 or 123.", "ガ カ\u3099キ fi aa"] * 4),
            model_writer=written,
            vocab_size=40,
            hard_vocab_limit=False,
            normalization_rule_tsv=table.name,
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())
    specials = [[text, 0.0] for text in ["<s>", "<pad>", "</s>", "<unk>"]]
    vocab = specials + [[piece.piece, round(piece.score, 3)] for piece in model.pieces[3:]] + [["カ", -9.0], ["\u3099", -9.0]]
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    return {
        "added_tokens": [{"id": i, **token(text, special=True)} for i, (text, _) in enumerate(specials)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "pre_tokenizer": steps({"type": "WhitespaceSplit"}, METASPACE),
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        "decoder": METASPACE,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": list({text: [text, score] for text, score in vocab}.values())},
    }


def token(content, **flags):
    unset = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized", "special"], False)
    return {"content": content, **unset, **flags}


def steps(*pretokenizers):
    return {"type": "Sequence", "pretokenizers": list(pretokenizers)}


def case(base, settings=None, changes=None, **files):
    """A string or a path replaces a file, None removes it, and an object is laid over its keys."""
    files = {name.replace("_json", ".json").replace("_txt", ".txt"): value for name, value in files.items()}
    given = {"tokenizer_config.json": settings, "tokenizer.json": changes}
    return {"base": base, "files": {**{name: value for name, value in given.items() if value}, **files}}


def added(base, **flags):
    first = len(definition(base)["model"]["vocab"])
    return {"added_tokens_decoder": {first: token("<think>", **flags), first + 1: token("<tool>", special=True)}}


def without_json(base, settings=None, **files):
    return case(base, settings, tokenizer_json=None, **files)


def byte_level_files(base):
    model = definition(base)["model"]
    lines = ["#version: 0.2", *(" ".join(pair) for pair in model["merges"]), ""]
    return {"vocab_json": json.dumps(model["vocab"], ensure_ascii=False), "merges_txt": "\n".join(lines)}


GPT2, LLAMA2, LLAMA3, TIED, QWEN = (f"models/{name}" for name in ["gpt2", "llama-2", "llama-3", "llama-tied", "qwen2"])
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
FRAME = {"bos_token": "<s>", "eos_token": "</s>"}
WORDS = "".join(f"{text}\n" for text in [*definition(BERT)["model"]["vocab"], "The", "οδοσ", "οδος", "中", "café"])
PIECES = {"tokenizer.model": {"copy": "sentencepiece/tokenizer.model"}}
UNIGRAM = unigram()
# T5's class takes the token at id 2 for the unknown one.
T5_SPECIALS = ["<pad>", "</s>", "<unk>", "<s>"]
T5_UNIGRAM = {
    **UNIGRAM,
    "added_tokens": [{"id": i, **token(text, special=True)} for i, text in enumerate(T5_SPECIALS)],
    "model": {**UNIGRAM["model"], "unk_id": 2, "vocab": [[text, 0.0] for text in T5_SPECIALS] + UNIGRAM["model"]["vocab"][4:]},
}

CASES = {
    "bos and eos only in special_tokens_map.json": case(
        TIED, special_tokens_map_json={"bos_token": "<s>", "eos_token": token("</s>")}
    ),
    "special_tokens_map.json beside added_tokens_decoder": case(
        TIED, added(TIED), special_tokens_map_json={"bos_token": "<s>"}
    ),
    "added_tokens.json": case(TIED, added_tokens_json={"<tool>": 304, "<think>": 303}),
    "additional_special_tokens": case(TIED, {"additional_special_tokens": ["<tool>", "<think>"]}),
    "extra_special_tokens": case(TIED, {"extra_special_tokens": {"image_token": "<tool>"}, "pad_token": "<pad>"}),
    "split_special_tokens": case(TIED, {**added(TIED), "split_special_tokens": True}),
    "a token only in added_tokens_decoder": case(TIED, added(TIED)),
    "a token only in added_tokens_decoder, of SentencePiece": case(LLAMA2, added(LLAMA2)),
    "added tokens with a gap in their ids": case(TIED, {"added_tokens_decoder": {310: token("<think>")}}),
    **{
        f"an added token with {flag}, in {base}": case(base, added(base, **{flag: True}))
        for flag in ["lstrip", "rstrip", "single_word", "normalized"]
        for base in [TIED, LLAMA2, BERT]
    },
    "add_bos_token false, against tokenizer.json": case(LLAMA3, {**FRAME, "add_bos_token": False}),
    "add_bos_token true, against tokenizer.json": case(TIED, {"bos_token": "<|im_start|>", "add_bos_token": True}),
    "add_eos_token true, against tokenizer.json": case(LLAMA3, {**FRAME, "add_eos_token": True}),
    "add_bos_token false, in Llama's class": case(LLAMA2, {**LLAMA, "add_bos_token": False, "add_eos_token": True}),
    "add_bos_token true, in GPT-2's class": case(GPT2, {"add_bos_token": True}),
    "Llama's class": case(LLAMA2, LLAMA),
    "Llama's class with legacy": case(LLAMA2, {**LLAMA, "legacy": True}),
    "Llama's class without add_prefix_space": case(LLAMA2, {**LLAMA, "add_prefix_space": False}),
    "GPT-2's class with add_prefix_space": case(GPT2, {"add_prefix_space": True}),
    **{
        f"Llama's class, overruled for {kind}": case(LLAMA2, LLAMA, config_json={"model_type": kind, "rope_scaling": None, "rope_parameters": None})
        for kind in ["mistral", "phi3"]
    },
    "GPT-NeoX's class": case(
        LLAMA3,
        {**FRAME, "tokenizer_class": "GPTNeoXTokenizer", "unk_token": "<pad>", "pad_token": "<pad>"},
        {"pre_tokenizer": {**BYTES, "use_regex": True}},
    ),
    "MPNet's class": case(
        BERT, {"tokenizer_class": "MPNetTokenizer", "do_lower_case": False, "bos_token": "[CLS]", "eos_token": "[SEP]"}
    ),
    "tokenizer.model alone": without_json(LLAMA2, **PIECES),
    "tokenizer.model in Llama's class": without_json(LLAMA2, LLAMA, **PIECES),
    "tokenizer.model with add_bos_token": without_json(
        LLAMA2, {**LLAMA, "add_bos_token": True, "add_eos_token": True}, **PIECES
    ),
    "vocab.json and merges.txt": without_json(GPT2, {"add_bos_token": True}, **byte_level_files(GPT2)),
    "vocab.json and merges.txt, for Qwen": without_json(QWEN, **byte_level_files(QWEN)),
    "vocab.txt": without_json(BERT, vocab_txt=WORDS),
    "vocab.txt with CRLF": without_json(BERT, vocab_txt=WORDS.replace("\n", "\r\n")),
    "vocab.txt, cased": without_json(BERT, {"do_lower_case": False}, vocab_txt=WORDS),
    "vocab.txt, with accents": without_json(BERT, {"strip_accents": False}, vocab_txt=WORDS),
    "do_lower_case against tokenizer.json": case(BERT, {"do_lower_case": False, "strip_accents": True}),
    "tokenize_chinese_chars false": case(BERT, {"tokenize_chinese_chars": False}),
    "truncation_side": case(BERT, {"truncation_side": "left"}),
    "unigram": case(LLAMA2, GENERIC, UNIGRAM),
    "unigram in XLM-R's class": case(LLAMA2, {"tokenizer_class": "XLMRobertaTokenizer"}, UNIGRAM),
    "unigram in T5's class": case(
        LLAMA2, {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, {**T5_UNIGRAM, "pre_tokenizer": METASPACE}
    ),
    **{
        f"the normalizer {step['type']}": case(TIED, GENERIC, {"normalizer": step})
        for step in [
            *({"type": name} for name in ["NFC", "NFKD", "Lowercase", "StripAccents", "Nmt"]),
            {"type": "Strip", "strip_left": True, "strip_right": False},
            {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": "$&"},
        ]
    },
    **{
        f"the pre-tokenizer {' '.join(map(str, step.values()))}": case(TIED, GENERIC, {"pre_tokenizer": steps(step, BYTES)})
        for step in [
            *({"type": name} for name in ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
            {"type": "Digits", "individual_digits": False},
            {"type": "Punctuation", "behavior": "Contiguous"},
            {"type": "CharDelimiterSplit", "delimiter": "t"},
            {"type": "FixedLength", "length": 3},
            *(
                {"type": "Split", "pattern": {"Regex": r"[\sa]"}, "behavior": behavior, "invert": invert}
                for behavior in ["Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
                for invert in [False, True]
            ),
        ]
    },
}

for each in CASES.values():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(FIXTURES / each["base"], name, dirs_exist_ok=True))
        for file, value in each["files"].items():
            path = folder / file
            if value is None:
                path.unlink()
            elif isinstance(value, str):
                path.write_bytes(value.encode())
            elif "copy" in value:
                shutil.copy(FIXTURES / value["copy"], path)
            else:
                path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **value}))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        each["ids"] = [tokenizer.encode(text) for text in TEXTS]
        each["truncated"] = tokenizer.encode(TEXTS[1] * 200, truncation=True, max_length=8)
        each["places"] = places(tokenizer, PLACED)
        each["pair"] = pair(tokenizer, TEXTS[1], "the cat " * 900, 9)

out = FIXTURES / "tokenizers" / "cases.json"
out.parent.mkdir(exist_ok=True)
compact = lambda value: json.dumps(value, separators=(",", ":"))
lines = ",\n".join(compact({"name": name, **each}) for name, each in CASES.items())
out.write_text(f'{{"texts":{compact(TEXTS)},"placed":{compact(PLACED)},"cases":[\n{lines}\n]}}\n')
