"""Writes test/fixtures/speech/models: tiny random wav2vec2 models, and what transformers computes for them and for
the real one. It needs Debian's pocketsphinx-testdata.

    python test/oracles/speech.py
"""

import json
import random
import shutil
import wave
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import (
    Wav2Vec2Config,
    Wav2Vec2CTCTokenizer,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
    Wav2Vec2Processor,
)

OUT = Path(__file__).parent.parent / "fixtures" / "speech" / "models"
CLIPS = Path("/usr/share/pocketsphinx/test/data/librivox")
# Of the real model's frames, every so many are kept.
STRIDE = 5


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def recognise(model, processor, samples):
    rate = processor.feature_extractor.sampling_rate
    logits = model(processor(samples, sampling_rate=rate, return_tensors="pt").input_values.to(model.dtype)).logits
    return logits[0], processor.batch_decode(logits.argmax(-1))[0]


def decodings(tokenizer, count):
    """Random frames, rich in blanks, spaces and repeats."""
    ids = [*range(count), *[tokenizer.pad_token_id] * 3, *[tokenizer.word_delimiter_token_id] * 5]
    frames = [[id for id in random.choices(ids, k=length) for _ in range(random.choice([1, 1, 2]))] for length in [1, 3, 8, 80] * 4]
    return [{"ids": each, "text": tokenizer.decode(each)} for each in frames]


def write_tiny(name, letters, tokenizer_settings, extractor, save, **settings):
    folder = OUT / name
    folder.mkdir(parents=True)
    write_json(folder / "vocab.json", {letter: id for id, letter in enumerate(letters)})
    tokenizer = Wav2Vec2CTCTokenizer(folder / "vocab.json", **tokenizer_settings)
    processor = Wav2Vec2Processor(feature_extractor=extractor, tokenizer=tokenizer)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = Wav2Vec2Config(vocab_size=len(tokenizer) + 1, pad_token_id=tokenizer.pad_token_id, **shape, **settings)
    model = Wav2Vec2ForCTC(config).eval()
    # Fresh norms and biases are ones and zeros, which would hide a mix-up among them.
    for key, parameter in model.named_parameters():
        is_scale = key.endswith(("norm.weight", "original0"))
        spread = 0.05 if parameter.dim() == 1 or is_scale else parameter[0].numel() ** -0.5
        parameter.copy_(torch.randn_like(parameter) * spread + is_scale)
    model.half().save_pretrained(folder)
    save(processor, folder)

    model, processor = model.float(), Wav2Vec2Processor.from_pretrained(folder)
    samples = (torch.randn(4111) * torch.linspace(0, 20, 4111).sin() * 8000 + 500).to(torch.int16)
    logits, text = recognise(model, processor, samples.numpy() / np.float32(32768))
    shortest, _ = recognise(model, processor, samples[:400].numpy() / np.float32(32768))
    silence, _ = recognise(model, processor, np.zeros(1000, np.float32))
    tensors = {"samples": samples, "logits": logits, "shortest": shortest, "silence": silence}
    save_file(tensors, folder / "expected.safetensors")
    expected = {"text": text, "decodings": decodings(processor.tokenizer, config.vocab_size)}
    for each in expected["decodings"]:
        offsets = processor.tokenizer.decode(each["ids"], output_word_offsets=True).word_offsets
        each["words"] = [[word["word"], int(word["start_offset"]), int(word["end_offset"])] for word in offsets]
    write_json(folder / "expected.json", expected)


def save_apart(processor, folder):
    """As version 4 did, with a preprocessor_config.json."""
    processor.feature_extractor.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)


def write_tiny_models():
    write_tiny(
        "base",
        ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAON'"],
        {},
        Wav2Vec2FeatureExtractor(),
        save_apart,
        conv_dim=[8, 8, 8, 8, 8, 8, 32],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
    )
    write_tiny(
        "large",
        [*"SÉM'.,|", "[UNK]", "[PAD]"],
        {
            "pad_token": "[PAD]",
            "unk_token": "[UNK]",
            "do_lower_case": True,
            "clean_up_tokenization_spaces": True,
        },
        Wav2Vec2FeatureExtractor(sampling_rate=8000, do_normalize=False),
        Wav2Vec2Processor.save_pretrained,
        conv_dim=[8, 12, 16],
        conv_kernel=[10, 7, 10],
        conv_stride=[5, 8, 4],
        conv_bias=True,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        layer_norm_eps=1e-2,
        num_conv_pos_embeddings=5,
        num_conv_pos_embedding_groups=2,
    )


def write_real():
    name = "facebook/wav2vec2-base-960h"
    model, processor = Wav2Vec2ForCTC.from_pretrained(name), Wav2Vec2Processor.from_pretrained(name)
    precise = Wav2Vec2ForCTC.from_pretrained(name).double()
    logits, texts, errors = {}, {}, []
    for path in sorted(CLIPS.glob("*.wav")):
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
        rounded, texts[path.name] = recognise(model, processor, samples)
        exact, _ = recognise(precise, processor, samples)
        logits[path.name] = exact[::STRIDE].float().contiguous()
        errors.append((rounded - exact).flatten())
    # The logits are f64's. This is how far transformers' own f32 is from them.
    errors = torch.cat(errors)
    rounding = {"rms": errors.square().mean().sqrt().item(), "largest": errors.abs().max().item()}
    (OUT / "real").mkdir()
    save_file(logits, OUT / "real" / "expected.safetensors")
    write_json(OUT / "real" / "expected.json", {"stride": STRIDE, "rounding": rounding, "texts": texts})


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(OUT, ignore_errors=True)
    write_tiny_models()
    write_real()
