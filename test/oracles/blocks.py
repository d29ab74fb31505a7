"""The block formats as real ggml has them, through the libggml-base that .ci/install-tools downloads.

blocks.py                writes test/fixtures/formats/blocks.gguf
blocks.py TYPE COUNT     decodes COUNT values from the blocks on standard input, to f32 on standard output
"""

import ctypes
import os
import sys
from pathlib import Path

import gguf
import numpy as np

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ggml = ctypes.CDLL(str(CACHE / "ggml-ts-libggml/libggml-base.so"))

EXACT = "q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q8_k tq1_0 tq2_0 mxfp4 nvfp4".split()
SEARCHED = "q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs".split()
GRIDS = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s".split()
WEIGHTED = "q4_0 q4_1 q5_0 q5_1".split() + SEARCHED + GRIDS


def type_id(name):
    """gguf-py lacks q2_0, so the numbers come from the library too."""
    ggml.ggml_type_name.restype = ctypes.c_char_p
    return next(i for i in range(43) if (ggml.ggml_type_name(i) or b"").decode().lower() == name)


def size(name, count):
    return ggml.ggml_row_size(type_id(name), ctypes.c_int64(count))


def call(function, source, target, count):
    getattr(ggml, function.replace("_k", "_K"))(source.ctypes, target.ctypes, ctypes.c_int64(count))
    return target


def encode(name, values):
    return call(f"quantize_row_{name}_ref", values, np.zeros(size(name, values.size), np.int8), values.size)


def encode_rows(name, values, importance):
    blocks = np.zeros(size(name, values.size), np.int8)
    extents = map(ctypes.c_int64, [0, values.size // importance.size, importance.size])
    ggml.ggml_quantize_chunk(type_id(name), values.ctypes, blocks.ctypes, *extents, importance.ctypes)
    return blocks


def decode(name, blocks, count):
    if name == "q8_1":  # ggml has no decoder for it, but without its sum it is q8_0.
        return decode("q8_0", np.delete(blocks.reshape(-1, 36), [2, 3], axis=1).flatten(), count)
    return call(f"dequantize_row_{name}", blocks, np.zeros(count, np.float32), count)


def write_fixture():
    random = np.random.default_rng(1)
    # Many magnitudes, then values that fall on ties, then zeros.
    magnitudes = random.standard_normal((48, 32)) * np.logspace(-5, 2.8, 48)[:, None]
    ties = random.integers(-24, 25, 512) / 2
    edges = np.concatenate([magnitudes.flatten(), ties, np.zeros(256)]).astype(np.float32)
    weights = (random.standard_t(5, 4096) / 50).astype(np.float32)

    writer = gguf.GGUFWriter(ROOT / "test/fixtures/formats/blocks.gguf", "blocks")
    writer.add_tensor("edges", edges)
    writer.add_tensor("weights", weights)
    for name in EXACT:
        writer.add_tensor(f"{name}.edges", encode(name, edges))
    for name in SEARCHED:
        error = decode(name, encode(name, weights), weights.size) - weights
        writer.add_float32(f"{name}.rmse", float(np.sqrt(np.mean(error**2))))
    # As in real models, a few columns matter far more than the rest.
    importance = np.random.default_rng(2).lognormal(0, 1.5, 512).astype(np.float32)
    writer.add_tensor("importance", importance)
    for name in GRIDS:
        error = decode(name, encode_rows(name, weights, np.ones(512, np.float32)), weights.size) - weights
        writer.add_float32(f"{name}.rmse", float(np.sqrt(np.mean(error**2))))
    for name in WEIGHTED:
        error = decode(name, encode_rows(name, weights, importance), weights.size) - weights
        writer.add_float32(f"{name}.weighted_rmse", float(np.sqrt(np.mean(importance * error.reshape(-1, 512) ** 2))))
    for name in EXACT + SEARCHED + GRIDS:
        blocks = random.integers(-128, 128, size(name, 512), np.int8)
        writer.add_tensor(f"{name}.random", blocks)
        writer.add_tensor(f"{name}.decoded", decode(name, blocks, 512))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if len(sys.argv) > 1:
    stdin = np.frombuffer(sys.stdin.buffer.read(), np.int8)
    sys.stdout.buffer.write(decode(sys.argv[1], stdin, int(sys.argv[2])).tobytes())
else:
    write_fixture()
