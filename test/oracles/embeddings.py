"""Writes test/fixtures/embeddings: a tiny random BERT, also as GGUF, and sentence-transformers' vectors for it and MiniLM.

    pip install sentence-transformers && python test/oracles/embeddings.py
"""

import json
import shutil
import string
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer, models
from transformers import BertConfig, BertModel, BertTokenizer

OUT = Path(__file__).parent.parent / "fixtures" / "embeddings"
TEXTS = [
    "The cat sat on the mat.",
    "A kitten is resting on a rug",
    "",
    "Stocks fell 3.5% on Tuesday, after the central bank's warning about inflation, wages and the price of energy",
    "Café NAÏVE 日本語 🦙 \u200b\ttab",
    "cat",
]
LONG = "the cat sat on the mat and then " * 50
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "##ing", ".", ",", "'"]
WORDS += [prefix + letter for prefix in ["", "##"] for letter in string.ascii_lowercase]


def write_gguf(model, path):
    config = model.config
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.CLS)
    writer.add_tokenizer_model("bert")
    # GGUF marks the start of a word, where WordPiece marks the rest.
    writer.add_token_list([word if word[0] == "[" else word[2:] if word[:2] == "##" else "▁" + word for word in WORDS])
    writer.add_token_types([gguf.TokenType.CONTROL if word[0] == "[" else gguf.TokenType.NORMAL for word in WORDS])
    writer.add_token_type_count(2)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        if not key.startswith("pooler."):
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), parameter.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tiny():
    shape = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    model = BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=128, **shape))
    for key, parameter in model.named_parameters():
        parameter.normal_(float(key.endswith("LayerNorm.weight")), 0.3)
    write_gguf(model, OUT / "bert.gguf")
    bare = OUT / "bare"
    model.save_pretrained(bare)
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(bare)

    encoder = models.Transformer(str(bare), max_seq_length=100)
    pooled = lambda mode, *rest: SentenceTransformer(modules=[encoder, models.Pooling(16, pooling_mode=mode), *rest])
    vectors = {mode: pooled(mode).encode(TEXTS, convert_to_tensor=True) for mode in ["mean", "cls", "max", "lasttoken"]}
    whole = pooled("max", models.Normalize())
    vectors["own"] = whole.encode(TEXTS + [LONG], convert_to_tensor=True)
    whole.save(str(OUT / "bert"), create_model_card=False)
    shutil.rmtree(bare)
    save_file({key: value.contiguous() for key, value in vectors.items()}, OUT / "bert.expected.safetensors")


def write_real():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    vectors = model.encode(TEXTS + [LONG], convert_to_tensor=True)
    save_file({"own": vectors.contiguous()}, OUT / "minilm.expected.safetensors")


torch.manual_seed(0)
torch.set_grad_enabled(False)
shutil.rmtree(OUT, ignore_errors=True)
OUT.mkdir()
(OUT / "texts.json").write_text(json.dumps({"texts": TEXTS, "long": LONG}) + "\n")
write_tiny()
write_real()
