"""whisper.cpp and faster-whisper, for whisper.ts.

    whisper.py convert MODEL FOLDER                      writes both peers' files, from a Hugging Face checkpoint
    whisper.py serve PEER FOLDER TYPE THREADS WAY AUDIO  transcribes once for each line of input, and answers in JSON
"""

import json
import re
import struct
import sys
import time
from pathlib import Path

# whisper.cpp keeps OpenAI's names.
RENAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}
# The header's code for each type. A quantised one also carries the version of the block formats, in thousands.
FILE_TYPES = {"f16": 1, "q8_0": 2007}


def write_whisper_cpp(path, kind, model, processor):
    from gguf import GGMLQuantizationType, quantize
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    config, filters = model.config, processor.feature_extractor.mel_filters.T.astype("f4")
    ints = lambda *values: struct.pack(f"{len(values)}i", *values)
    encoder = config.max_source_positions, config.d_model, config.encoder_attention_heads, config.encoder_layers
    decoder = config.max_target_positions, config.d_model, config.decoder_attention_heads, config.decoder_layers
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    pieces = processor.tokenizer.convert_ids_to_tokens(list(range(config.eos_token_id)))
    with open(path, "wb") as file:
        file.write(b"lmgg" + ints(config.vocab_size, *encoder, *decoder, config.num_mel_bins, FILE_TYPES[kind]))
        file.write(ints(*filters.shape) + filters.tobytes() + ints(len(pieces)))
        for piece in pieces:
            file.write(ints(len(piece)) + bytes(map(byte_of.get, piece)))
        for name, parameter in model.named_parameters():
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            data = parameter.detach().numpy()
            stored = GGMLQuantizationType[{2: kind, 3: "f16"}.get(data.ndim * name.endswith("weight"), "f32").upper()]
            shape = (*data.shape, 1) if re.search(r"conv\d\.bias", name) else data.shape
            file.write(ints(len(shape), len(name), stored, *reversed(shape)) + name.encode())
            file.write(quantize(data, stored).tobytes())


def convert(name, folder):
    from ctranslate2.converters import TransformersConverter
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    Path(folder).mkdir()
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
    for kind in FILE_TYPES:
        write_whisper_cpp(f"{folder}/{kind}.bin", kind, model, processor)
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(f"{folder}/ctranslate2")


def whisper_cpp(folder, kind, threads, way):
    from pywhispercpp.model import Model

    model = Model(
        f"{folder}/{kind}.bin",
        redirect_whispercpp_logs_to=None,
        context_params={"use_gpu": False, "flash_attn": way == "flash"},
        n_threads=threads,
        language="en",
        no_timestamps=True,
        no_context=True,
        temperature_inc=0.0,
        greedy={"best_of": 1},
        print_progress=False,
    )
    return model.transcribe


def faster_whisper(folder, kind, threads, way):
    from faster_whisper import WhisperModel

    compute_type = {"f32": "float32", "q8_0": "int8"}[kind]
    model = WhisperModel(f"{folder}/ctranslate2", device="cpu", compute_type=compute_type, cpu_threads=threads)
    return lambda audio: model.transcribe(audio, language="en", beam_size=1, temperature=0, without_timestamps=True)[0]


def serve(peer, folder, kind, threads, way, audio):
    import numpy

    transcribe = {"whisper.cpp": whisper_cpp, "faster-whisper": faster_whisper}[peer](folder, kind, int(threads), way)
    samples = numpy.fromfile(audio, "f4")
    for _ in sys.stdin:
        start = time.perf_counter()
        text = " ".join(segment.text for segment in transcribe(samples))
        print(json.dumps({"seconds": time.perf_counter() - start, "text": text}), flush=True)


{"convert": convert, "serve": serve}[sys.argv[1]](*sys.argv[2:])
