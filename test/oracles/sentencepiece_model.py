"""Writes test/fixtures/sentencepiece: a tiny tokenizer.model, and its pieces as the library reads them.

    pip install sentencepiece && python test/oracles/sentencepiece_model.py
"""

import io
import json
from pathlib import Path

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

OUT = Path(__file__).parent.parent / "fixtures" / "sentencepiece"
CORPUS = ["The cat sat on the mat, and then the other cat's hat is 12 or 123.", "a \ufeff\ufeff café"] * 4

model = io.BytesIO()
SentencePieceTrainer.train(
    sentence_iterator=iter(CORPUS),
    model_writer=model,
    model_type="bpe",
    vocab_size=310,
    byte_fallback=True,
    add_dummy_prefix=False,
    normalization_rule_name="identity",
    minloglevel=2,
)
reader = SentencePieceProcessor(model_proto=model.getvalue())
ids = range(reader.vocab_size())
expected = {
    "tokens": [reader.id_to_piece(i) for i in ids],
    "scores": [reader.get_score(i) for i in ids],
    "types": [2 if reader.is_unknown(i) else 3 if reader.is_control(i) else 6 if reader.is_byte(i) else 1 for i in ids],
}
OUT.mkdir(exist_ok=True)
(OUT / "tokenizer.model").write_bytes(model.getvalue())
(OUT / "expected.json").write_text(json.dumps(expected) + "\n")
