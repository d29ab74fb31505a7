"""Writes test/fixtures/encoders: small random encoders of every family and job, with what sentence-transformers and
transformers' pipelines give for them, and the same for four real models.

    pip install sentence-transformers && python test/oracles/encoders.py record [REGEX]
    python test/oracles/encoders.py convert FOLDER...   # llama.cpp's converter writes FOLDER/llama.cpp.gguf

As for the text families, a fixture holds each tensor's range, and test/models/encoders.ts draws the weights again.
"""

import json
import re
import shutil
import string
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parent / "families"))
from harness import FIXTURES, converter, draw, range_of

OUT = FIXTURES / "encoders"
SENTENCE = "The cat sat on the mat, and then a dog came in. "
# Its tokens outnumber every window, and MPNet's farthest bucket.
LONG = "".join(f"{SENTENCE}{word} " for word in ["Why", "jump", "over", "quick", "foxes", "today"]).strip()
TOO_LONG = " ".join([LONG] * 3)
TEXTS = ["The cat sat on the mat.", "a", "Kittens are resting on a rug", "Café 🦙 naïve, isn't it", LONG, TOO_LONG]
QUERY = "where is the cat"
PAIRS = [(QUERY, TEXTS[0]), (QUERY, TOO_LONG), (TOO_LONG, QUERY), (TOO_LONG, LONG)]
PROMPTS = dict(query="the query: ", document="a document: ")
AGGREGATIONS = ["none", "simple", "first", "average", "max"]
CONTEXT = 256
STRIDE = 32


def wordpiece(*special):
    words = [*special, "the", "cat", "sat", "on", "##ing", ".", ",", "'", ":"]
    words += [prefix + letter for prefix in ["", "##"] for letter in string.ascii_lowercase]
    return {word: index for index, word in enumerate(words)}


def byte_level(*special):
    from tokenizers.pre_tokenizers import ByteLevel

    merges = [tuple(each.split()) for each in ["h e", "Ġ t", "Ġt he", "a t", "Ġ c", "Ġc at", "Ġ a", "Ġ o", "Ġo n", "e n"]]
    pieces = [*special, *sorted(ByteLevel.alphabet()), *map("".join, merges)]
    return dict(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def templated(single, pair, **special):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    names = list(dict.fromkeys(special.values()))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**byte_level(*names)))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [(n, i) for i, n in enumerate(names)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def make_tokenizers():
    import transformers as t

    pieces = ["▁", "▁the", "▁cat", "▁a", "▁on", "at", "en", *string.ascii_letters, *".,':"]
    scored = [(piece, -2 - 0.37 * (index % 11) - 0.001 * index) for index, piece in enumerate(pieces)]
    roberta = ["<s>", "<pad>", "</s>", "<unk>"]
    return {
        "bert": t.BertTokenizer(vocab=wordpiece("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")),
        "mpnet": t.MPNetTokenizer(vocab=wordpiece(*roberta[:3], "[UNK]", "<mask>")),
        "roberta": t.RobertaTokenizer(**byte_level(*roberta, "<mask>")),
        "xlm-roberta": t.XLMRobertaTokenizer(vocab=[*((piece, 0.0) for piece in roberta), *scored, ("<mask>", 0.0)]),
        "modernbert": templated(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]"
        ),
        "qwen": templated("$A <|endoftext|>", "$A $B <|endoftext|>", eos_token="<|endoftext|>", pad_token="<|endoftext|>"),
    }


def case(job, model_type, tokenizer, converts=False, edit=lambda config: config, modules=None, saving={}, **config):
    """`converts` says that llama.cpp's converter takes the model, and keeps all of it."""
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=CONTEXT)
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 48
    if model_type in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        sizes["max_position_embeddings"] += 2
    config = {"model_type": model_type, **sizes, **config}
    return SimpleNamespace(**locals(), ranges={})


def labels(*names):
    return dict(id2label=dict(enumerate(names)))


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def older_modernbert(config):
    thetas = [config["rope_parameters"][f"{kind}_attention"]["rope_theta"] for kind in ["full", "sliding"]]
    return dict(without(config, "rope_parameters", "layer_types"), global_rope_theta=thetas[0], local_rope_theta=thetas[1])


def remote_nomic(config):
    """As nomic-embed-text was published, for its own modelling code."""
    renamed = dict(n_embd="hidden_size", n_head="num_attention_heads", n_inner="intermediate_size")
    renamed.update(n_layer="num_hidden_layers", layer_norm_epsilon="layer_norm_eps")
    off = "causal mlp_fc1_bias mlp_fc2_bias parallel_block prenorm qkv_proj_bias rotary_emb_interleaved use_rms_norm"
    return dict(
        {key: config[key] for key in ["architectures", "model_type", "type_vocab_size", "vocab_size"]},
        **{old: config[new] for old, new in renamed.items()},
        **dict.fromkeys(off.split(), False),
        activation_function="swiglu",
        n_positions=8192,
        max_trained_positions=2048,
        rotary_emb_base=config["rope_parameters"]["rope_theta"],
        rotary_emb_fraction=1.0,
        rotary_emb_scale_base=None,
        rotary_scaling_factor=None,
    )


MOODS, TAGS = labels("sad", "calm", "glad"), labels("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
IDS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
MODERN = dict(IDS, cls_token_id=1, sep_token_id=2, num_hidden_layers=4, local_attention=12)
THETAS = dict(rope_parameters=dict(full_attention=dict(rope_theta=900.0), sliding_attention=dict(rope_theta=40.0)))
NOMIC = dict(rope_parameters=dict(rope_type="default", rope_theta=300.0), layer_norm_eps=1e-3)
DECODER = dict(num_key_value_heads=2, head_dim=16, pad_token_id=0)
IDENTITY = dict(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")

# An embedder's modules are its pooling, and then (outputs, bias, activation) for each Dense. A reranker with
# modules is saved by CrossEncoder.
CASES = {
    "bert-embedder": case("embed", "bert", "bert", modules=["cls", (24, True, "Tanh"), (8, False, "GELU")], hidden_act="relu"),
    "bert-reranker": case("rerank", "bert", "bert", edit=lambda config: {**config, **IDENTITY}, num_labels=1),
    "bert-classifier": case("classify", "bert", "bert", layer_norm_eps=1e-3),
    "bert-tagger": case("tag", "bert", "bert", **TAGS),
    "distilbert-embedder": case("embed", "distilbert", "bert", converts=True, modules=["mean"]),
    "distilbert-classifier": case("classify", "distilbert", "bert", converts=True, **MOODS),
    "distilbert-reranker": case("rerank", "distilbert", "bert", modules=True, num_labels=1),
    "distilbert-tagger": case("tag", "distilbert", "bert", activation="relu", **TAGS),
    "roberta-embedder": case("embed", "roberta", "roberta", converts=True, modules=["mean"], type_vocab_size=1),
    "roberta-classifier": case(
        "classify", "roberta", "roberta", converts=True, problem_type="multi_label_classification", **MOODS
    ),
    "roberta-tagger": case("tag", "roberta", "roberta", type_vocab_size=1, **TAGS),
    "xlm-roberta-reranker": case("rerank", "xlm-roberta", "xlm-roberta", type_vocab_size=1, num_labels=1),
    "camembert-tagger": case("tag", "camembert", "xlm-roberta", type_vocab_size=1, **TAGS),
    "mpnet-embedder": case("embed", "mpnet", "mpnet", modules=["mean"]),
    "mpnet-classifier": case("classify", "mpnet", "mpnet", problem_type="regression", **MOODS),
    "modernbert-embedder": case(
        "embed", "modernbert", "modernbert", converts=True, edit=older_modernbert, modules=["mean"], **MODERN, **THETAS
    ),
    "modernbert-reranker": case(
        "rerank", "modernbert", "modernbert", converts=True, classifier_pooling="mean", num_labels=1, **MODERN, **THETAS
    ),
    "modernbert-classifier": case(
        "classify", "modernbert", "modernbert", converts=True, global_attn_every_n_layers=2, hidden_activation="silu",
        classifier_activation="silu", **MODERN, **MOODS,
    ),
    "modernbert-tagger": case(
        "tag", "modernbert", "modernbert", norm_bias=True, attention_bias=True, mlp_bias=True, classifier_bias=True,
        layer_types=["sliding_attention", "full_attention", "full_attention", "sliding_attention"], **MODERN, **TAGS,
    ),
    "nomic-bert-embedder": case(
        "embed", "nomic_bert", "bert", converts=True, edit=lambda config: {**remote_nomic(config), **config},
        modules=["mean"], **NOMIC,
    ),
    "nomic-bert-remote-code": case("embed", "nomic_bert", "bert", edit=remote_nomic, modules=["cls"], **NOMIC),
    "nomic-bert-classifier": case(
        "classify", "nomic_bert", "bert", saving=dict(save_original_format=False), head_dim=16, hidden_act="gelu", **MOODS
    ),
    "qwen3-embedder": case("embed", "qwen3", "qwen", converts=True, modules=["lasttoken"], **DECODER),
    "gemma3-embedder": case(
        "embed", "gemma3_text", "modernbert", converts=True, use_bidirectional_attention=True, sliding_window=12,
        query_pre_attn_scalar=16, num_hidden_layers=7, modules=["mean", (64, False, "Identity"), (32, False, "Identity")],
        **{**DECODER, **IDS}, **THETAS,
    ),
}  # fmt: skip

REAL = {
    "sentence-transformers/all-mpnet-base-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
    "dslim/bert-base-NER": "tag",
}
REAL_TEXTS = [
    "My name is Wolfgang Schmidtbauer, and I live in Berlin.",
    "🦙 Zoë Müller left Hugging Face for the United Nations in São Paulo",
    "A tedious, joyless film.",
    "The cat is asleep on the sofa in the living room.",
]


def rounded(values):
    return json.loads(json.dumps(values), parse_float=lambda text: round(float(text), 6))


def results(job, source, texts, pairs):
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import pipeline

    if job == "embed":
        model = SentenceTransformer(source)
        return {name or "plain": model.encode(texts, prompt_name=name).tolist() for name in [None, "query"]}
    if job == "rerank":
        return {"scores": CrossEncoder(source).predict([(QUERY, text) for text in texts] + pairs).tolist()}
    if job == "classify":
        classifier = pipeline("text-classification", source, top_k=None, truncation=True)
        inputs = texts + [dict(text=text, text_pair=pair) for text, pair in pairs]
        logits = [[each["score"] for each in row] for row in classifier(inputs, function_to_apply="none")]
        return {"labels": classifier(inputs), "logits": logits}
    tagger = pipeline("token-classification", source)

    def entities(text, **options):
        utf16 = lambda offset: len(text[:offset].encode("utf-16-le")) // 2
        label = lambda each: each.get("entity_group") or each["entity"]
        return [[label(each), utf16(each["start"]), utf16(each["end"]), float(each["score"])] for each in tagger(text, **options)]

    found = {name: [entities(text, aggregation_strategy=name) for text in texts[:4]] for name in AGGREGATIONS}
    # Of long texts, only the last entities are kept.
    for name, options in dict(truncated={}, strided=dict(stride=STRIDE)).items():
        whole = [entities(text, aggregation_strategy="first", **options) for text in texts[5:]]
        found[name] = [dict(count=len(each), last=each[-40:]) for each in whole]
    return found


def save_model(case, tokenizer, folder):
    import torch
    import transformers as t
    from sentence_transformers import CrossEncoder, SentenceTransformer, models

    config = t.AutoConfig.for_model(**json.loads(json.dumps(without(case.config, "id2label"))), vocab_size=len(tokenizer))
    config.update({key: case.config[key] for key in ["id2label"] if key in case.config})
    auto = {"embed": t.AutoModel, "tag": t.AutoModelForTokenClassification}.get(case.job, t.AutoModelForSequenceClassification)
    auto.from_config(config).save_pretrained(folder, **case.saving)
    tokenizer.save_pretrained(folder)
    if case.job == "rerank" and case.modules:
        settings = dict(activation_fn=torch.nn.Identity(), max_length=100, prompts=PROMPTS, default_prompt_name="query")
        CrossEncoder(str(folder), **settings).save(str(folder), create_model_card=False)
        # The tokenizers' files are shared, so the limit goes where older versions kept it.
        path = folder / "sentence_bert_config.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), "max_seq_length": 100}))
    if case.job != "embed":
        return
    steps, width = [models.Transformer(str(folder)), models.Pooling(32, pooling_mode=case.modules[0])], 32
    for outputs, bias, activation in case.modules[1:]:
        steps.append(models.Dense(width, outputs, bias, getattr(torch.nn, activation)()))
        width = outputs
    # Unnormalised vectors test the tolerance harder.
    steps += [models.Normalize()] if case.modules[1:] else []
    SentenceTransformer(modules=steps, prompts=PROMPTS).save(str(folder), create_model_card=False)


def record(name, case, tokenizer, folder):
    from safetensors.torch import load_file, save_file

    save_model(case, tokenizer, folder)
    shutil.copytree(OUT / "tokenizers" / case.tokenizer, folder, dirs_exist_ok=True)
    weights = {}
    for path in sorted(folder.rglob("model.safetensors")):
        tensors = sorted(load_file(path).items())
        recipes = {key: ["F32", list(tensor.shape), *range_of(case, key, tensor)] for key, tensor in tensors}
        save_file({key: draw(seed, *each) for seed, (key, each) in enumerate(recipes.items())}, path, {"format": "pt"})
        weights[str(path.relative_to(folder))] = recipes
    paths = [path for path in sorted(folder.rglob("*.json")) if not path.name.startswith("tokenizer")]
    files = {str(path.relative_to(folder)): json.loads(path.read_text()) for path in paths}
    # JavaScript would write 0.0 as 0, which transformers refuses for these keys. They serve only training.
    training = [key for key in files["config.json"] if re.search("dropout|initializer", key)]
    files["config.json"] = case.edit(without(files["config.json"], *training))
    # transformers reads none of the sizes in nomic-bert's original config, so it gets its own.
    if case.edit is not remote_nomic:
        (folder / "config.json").write_text(json.dumps(files["config.json"]))
    expected = rounded(results(case.job, str(folder), TEXTS, PAIRS))
    write(name, dict(job=case.job, tokenizer=case.tokenizer, converts=case.converts, files=files, weights=weights, expected=expected))


def write(name, fixture):
    lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in fixture.items()]
    (OUT / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_all(pattern=""):
    (OUT / "cases").mkdir(parents=True, exist_ok=True)
    write("inputs", dict(texts=TEXTS, query=QUERY, pairs=PAIRS, stride=STRIDE, realTexts=REAL_TEXTS))
    tokenizers = make_tokenizers()
    for name, tokenizer in tokenizers.items():
        tokenizer.model_max_length = CONTEXT
        for path in map(Path, tokenizer.save_pretrained(OUT / "tokenizers" / name)):
            path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":"), ensure_ascii=False) + "\n")
    for name, case in CASES.items():
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as folder:
                record(f"cases/{name}", case, tokenizers[case.tokenizer], Path(folder))
    if re.search(pattern, "real"):
        texts = lambda job: REAL_TEXTS[1:3] if job == "embed" else REAL_TEXTS
        found = {name: results(job, name, texts(job), [(QUERY, " ".join([TOO_LONG] * 3))]) for name, job in REAL.items()}
        write("real", rounded({name: without(each, "query") for name, each in found.items()}))


def convert(*folders):
    script = converter("0.3.38")
    text_model = sys.modules["conversion.base"].TextModel
    construct = text_model.__init__

    # Each family writes its own kind of vocabulary, which has GPT-2's pre-tokenizer where it is byte-level.
    def with_own_vocabulary(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        del self.set_vocab
        self.get_vocab_base_pre = lambda tokenizer: "gpt-2"

    text_model.__init__ = with_own_vocabulary
    for folder in folders:
        output = ["--outtype", "f32", "--outfile", f"{folder}/llama.cpp.gguf"]
        sys.argv = ["convert", folder, *output, "--sentence-transformers-dense-modules"]
        script.main()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"record": record_all, "convert": convert}[sys.argv[1]](*sys.argv[2:])
