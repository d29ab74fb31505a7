"""Writes test/fixtures/speech/whisper: tiny random Whisper models, and what transformers computes for them and for
the real ones. It needs Debian's pocketsphinx-testdata and espeak-ng.

    python test/oracles/whisper.py [tiny] [real]
"""

import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)
from transformers.models.whisper.tokenization_whisper import LANGUAGES, _combine_tokens_into_words

OUT = Path(__file__).parent.parent / "fixtures" / "speech" / "whisper"
CLIPS = Path("/usr/share/pocketsphinx/test/data/librivox")
RATE = 16000


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def features_of(processor, samples):
    extractor = processor.feature_extractor
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    audio = samples / np.float32(32768)
    return extractor(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)


def segment_of(segment, tokenizer, first_timestamp, language, window_seconds, duration):
    """As the pipeline gives it: from its opening timestamp, with each token running from the last one's time."""
    tokens, start, end = segment["tokens"].tolist(), float(segment["start"]), float(segment["end"])
    result = segment["result"]
    generated = (result if torch.is_tensor(result) else result["sequences"]).tolist()[segment["idxs"][0] :]
    has_pair = any(min(pair) >= first_timestamp for pair in zip(generated, generated[1:]))
    if not has_pair and not segment["follows"]:
        # Text that no timestamp closes has no end there. Ours lasts as long as its window.
        end = end if tokens[-1] >= first_timestamp else min(start + window_seconds, duration)
        start += 0.02 * (tokens[0] - first_timestamp)
    kept = [i for i, token in enumerate(tokens) if token < tokenizer.eos_token_id]
    text = [tokens[i] for i in kept]
    timed = {"text": tokenizer.decode(text).strip(), "start": round(start, 2), "end": round(end, 2)}
    if "token_timestamps" not in segment:
        return timed
    times = [round(time, 2) for time in segment["token_timestamps"].tolist()]
    words, _, indices = _combine_tokens_into_words(tokenizer, text, LANGUAGES[language])
    words = [[word.strip(), times[kept[at[0]] - 1], times[kept[at[-1]]]] for word, at in zip(words, indices)]
    return {**timed, "words": [word for word in words if word[0]]}


def transcribe(model, processor, samples, **options):
    """The options are those of our `transcribe`."""
    tokenizer, inputs = processor.tokenizer, features_of(processor, samples)
    generation, timestamps = model.generation_config, options.get("timestamps")
    settings, language = {}, "en"
    if generation.is_multilingual:
        detected = model.detect_language(inputs.input_features, num_segment_frames=2 * model.config.max_source_positions)
        language = options.get("language", tokenizer.convert_ids_to_tokens(detected.item())[2:-2])
        settings = {"language": language, "task": options.get("task", "transcribe")}
    if "prompt" in options:
        settings["prompt_ids"] = tokenizer.get_prompt_ids(options["prompt"], return_tensors="pt")
    output = model.generate(
        **inputs,
        **settings,
        temperature=0.0,
        return_timestamps=bool(timestamps) or None,
        return_token_timestamps=timestamps == "word",
        condition_on_prev_tokens=options.get("conditionOnPreviousText", False),
        return_segments=True,
    )
    (segments,) = output["segments"]
    text = [token for token in output["sequences"][0].tolist() if token < tokenizer.eos_token_id]
    case = {"options": options, "length": len(samples), "text": tokenizer.decode(text).strip()}
    if not timestamps:
        return case
    for before, segment in zip([None, *segments], segments):
        segment["follows"] = before is not None and before["idxs"][1] == segment["idxs"][0]
    written = "en" if settings.get("task") == "translate" else language
    seconds = processor.feature_extractor.chunk_length, 0.02 * (inputs.attention_mask.sum().item() // 2)
    timed = [segment_of(each, tokenizer, generation.no_timestamps_token_id + 1, written, *seconds) for each in segments]
    return {**case, "language": language, "segments": [each for each in timed if each["text"]]}


def language_probabilities(model, processor, samples):
    features = features_of(processor, samples[: processor.feature_extractor.n_samples]).input_features
    ids = model.generation_config.lang_to_id
    logits = model(features, decoder_input_ids=torch.tensor([[model.config.decoder_start_token_id]])).logits[0, 0]
    ranked = sorted(zip(logits[list(ids.values())].softmax(0).tolist(), ids), reverse=True)
    return [{"language": token[2:-2], "probability": probability} for probability, token in ranked[:3]]


def measures_of(model, processor, samples):
    """What the guards see in one window's greedy text."""
    tokenizer, features = processor.tokenizer, features_of(processor, samples).input_features
    settings = {"task": "transcribe", "return_timestamps": True, "force_unique_generate_call": True}
    output = model.generate(features, **settings, output_scores=True, return_dict_in_generate=True)
    tokens = output.sequences[0, -len(output.scores) :]
    first = model(features, decoder_input_ids=output.sequences[:, :1]).logits[0, 0]
    return {
        "text": tokenizer.decode(tokens[tokens < tokenizer.eos_token_id]).strip(),
        "meanLogProb": model._retrieve_avg_logprobs([row[0] for row in output.scores], tokens, 0.0).item(),
        "noSpeechProbability": first.softmax(0)[model.generation_config.no_timestamps_token_id - 1].item(),
    }


def tiny_tokenizer():
    merges = [("Ġ", letter) for letter in 'abcdefghijklmnopqrstuvwxyz"(']
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = WhisperTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, merges=merges)
    control = "startoftranscript en zh de translate transcribe startoflm startofprev nospeech notimestamps"
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in control.split()]})
    tokenizer.add_tokens([f"<|{0.02 * i:.2f}|>" for i in range(51)])
    return tokenizer


def write_tiny(name, samples, cases, is_multilingual, alignment_heads, **settings):
    """A window is one second."""
    folder, tokenizer = OUT / name, tiny_tokenizer()
    id_of = lambda name: tokenizer.convert_tokens_to_ids(f"<|{name}|>")
    end = id_of("endoftext")
    ids = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    shape = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 64, "max_source_positions": 50}
    config = WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **ids, **shape, **settings)
    model = WhisperForConditionalGeneration(config).eval()
    # Fresh norms and biases are ones and zeros, which would hide a mix-up among them.
    for key, parameter in model.named_parameters():
        spread = 0.1 if parameter.dim() == 1 else 0.5 if "embed" in key else 2 * parameter[0].numel() ** -0.5
        parameter.copy_(torch.randn_like(parameter) * spread + key.endswith("norm.weight"))
    is_word = lambda id: tokenizer.decode([id]).strip() in list('abcdefghijklmnopqrstuvwxyz"(),.-')
    model.generation_config = GenerationConfig(
        **ids,
        max_length=config.max_target_positions,
        suppress_tokens=[*(id for id in range(end) if not is_word(id)), *range(end + 1, id_of("notimestamps"))],
        begin_suppress_tokens=[tokenizer.convert_tokens_to_ids("Ġa"), end],
        no_timestamps_token_id=id_of("notimestamps"),
        prev_sot_token_id=id_of("startofprev"),
        max_initial_timestamp_index=5,
        is_multilingual=is_multilingual,
        alignment_heads=alignment_heads,
    )
    if is_multilingual:
        model.generation_config.lang_to_id = {f"<|{code}|>": id_of(code) for code in ["en", "zh", "de"]}
        model.generation_config.task_to_id = {task: id_of(task) for task in ["transcribe", "translate"]}
    model.half().save_pretrained(folder)
    WhisperProcessor(WhisperFeatureExtractor(config.num_mel_bins, chunk_length=1), tokenizer).save_pretrained(folder)
    for path in folder.glob("*.json"):
        write_json(path, json.loads(path.read_text()))

    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(folder)
    features = features_of(processor, samples[:12345]).input_features
    tokens = torch.randint(len(tokenizer), (1, config.max_target_positions))
    output = model(features, decoder_input_ids=tokens)
    tensors = {
        "features": features[0],
        "encoded": output.encoder_last_hidden_state[0],
        "tokens": tokens[0].int(),
        "logits": output.logits[0, :, ::8],
    }
    if is_multilingual:
        tensors["lastFeatures"] = features_of(processor, samples).input_features[0, :, -30:]
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "expected.safetensors")
    expected = {"cases": [transcribe(model, processor, samples[:length], **options) for length, options in cases]}
    if is_multilingual:
        expected["languages"] = language_probabilities(model, processor, samples)
        expected["measures"] = measures_of(model, processor, samples[:12345])
        texts = {"en": ' "well-known (café)," he said: 3.5 naïve 🙂!', "zh": "他说：“你好，世界。”ok"}
        tokens = {language: tokenizer.encode(text, add_special_tokens=False) for language, text in texts.items()}
        expected["words"] = [
            [language, ids, *_combine_tokens_into_words(tokenizer, ids, LANGUAGES[language])[::2]]
            for language, ids in tokens.items()
        ]
    write_json(folder / "expected.json", expected)


def write_tiny_models():
    torch.manual_seed(0)
    # The second half is 50 dB louder, which moves the level that the first half's features are cut off at.
    time = torch.arange(48_090) / RATE
    sound = (2000 * time * (1 + time)).sin() * (9 * time).sin() + 0.02 * torch.randn(len(time))
    samples = (sound * torch.where(time > 1.5, 20_000, 60)).to(torch.int16)
    OUT.mkdir(exist_ok=True)
    save_file({"samples": samples}, OUT / "sound.safetensors")
    samples, whole = samples.numpy(), len(samples)
    # After a short recording's end, transformers would go on to decode its padding, so these fill their window.
    cases = [
        (RATE - 99, {}),
        (RATE, {"timestamps": "segment"}),
        (whole, {}),
        (whole, {"timestamps": "word"}),
        (whole, {"timestamps": "segment", "prompt": "a b c"}),
        (whole, {"timestamps": "word", "prompt": "x y", "conditionOnPreviousText": True}),
    ]
    multilingual = [(RATE, {"language": "de", "task": "translate"}), (whole, {"timestamps": "word", "language": "zh"})]
    heads = lambda encoder, decoder: {"encoder_attention_heads": encoder, "decoder_attention_heads": decoder}
    for name in ["multilingual", "english"]:
        shutil.rmtree(OUT / name, ignore_errors=True)
    write_tiny(
        "multilingual",
        samples,
        cases + multilingual,
        is_multilingual=True,
        alignment_heads=[[0, 1], [1, 0], [1, 1]],
        encoder_layers=2,
        decoder_layers=2,
        max_target_positions=70,
        **heads(2, 2),
    )
    write_tiny(
        "english",
        samples,
        cases,
        is_multilingual=False,
        alignment_heads=[[0, 3], [0, 0]],
        num_mel_bins=128,
        encoder_layers=2,
        decoder_layers=1,
        max_target_positions=24,
        tie_word_embeddings=False,
        scale_embedding=True,
        median_filter_width=3,
        **heads(1, 4),
    )


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def write_real():
    clips = {path.name: read_wav(path) for path in sorted(CLIPS.glob("*.wav"))}
    # Each clip twice, with a second of silence after it.
    long = np.concatenate([np.pad(clip, (0, RATE)) for clip in [*clips.values(), *reversed(clips.values())]])
    text = "Guten Morgen, das Wetter ist heute sehr schön."
    speech = subprocess.run(["espeak-ng", "-v", "de", "--stdout", text], capture_output=True, check=True)
    convert = ["sox", "-R", "-t", "wav", "-", "-r", str(RATE), OUT / "german.wav"]
    subprocess.run(convert, input=speech.stdout, check=True)
    german = read_wav(OUT / "german.wav")
    expected = {}
    for size in ["tiny", "base", "tiny.en"]:
        name = f"openai/whisper-{size}"
        model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
        run = lambda samples, **options: transcribe(model, processor, samples, **options)
        expected[size] = {"clips": {name: run(clip)["text"] for name, clip in clips.items()}}
        if size != "tiny.en":
            expected[size]["long"] = [run(long, timestamps="word")]
            expected[size]["languages"] = language_probabilities(model, processor, german)
            expected[size]["german"] = [run(german, timestamps="word"), run(german, task="translate")]
        if size == "tiny":
            expected[size]["long"].append(run(long, timestamps="segment", prompt="Dashwood", conditionOnPreviousText=True))
    write_json(OUT / "real.json", expected)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    parts = sys.argv[1:] or ["tiny", "real"]
    if "tiny" in parts:
        write_tiny_models()
    if "real" in parts:
        write_real()
