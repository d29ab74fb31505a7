"""Writes test/fixtures/formats with gguf-py, safetensors and PyTorch: python test/oracles/formats.py"""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

OUT = Path(__file__).parent.parent / "fixtures" / "formats"
random = np.random.default_rng(1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_quantized(writer, name, values, kind):
    blocks = gguf.quants.quantize(values, kind)
    writer.add_tensor(name, blocks, raw_dtype=kind)
    return blocks


def write_codecs():
    """Blocks of many magnitudes, then blocks whose scaled values fall on ties, then ones whose peaks tie."""
    blocks = random.standard_normal((56, 32)) * np.logspace(-7, 4, 56)[:, None]
    ties = random.integers(-253, 254, (4, 32)) / 2
    ties[:, 0] = 127
    peaks = random.integers(-16, 17, (4, 32)) / 2
    peaks[:, :2] = [[8, -8], [-8, 8], [8, 8], [-8, -8]]
    source = np.concatenate([blocks, ties, peaks]).astype(np.float32).reshape(16, 128)

    writer = gguf.GGUFWriter(OUT / "codecs.gguf", "codecs")
    writer.add_tensor("source", source)
    for kind in (Type.Q8_0, Type.Q4_0, Type.F16, Type.BF16):
        encoded = add_quantized(writer, kind.name.lower(), source, kind)
        writer.add_tensor(f"{kind.name.lower()}.decoded", gguf.quants.dequantize(encoded, kind))
    add_quantized(writer, "q5_1", source[:1], Type.Q5_1)
    finish(writer)


def write_sample(name, alignment=None, **options):
    writer = gguf.GGUFWriter(OUT / name, "sample", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_uint8("u8", 255)
    writer.add_int8("i8", -128)
    writer.add_uint16("u16", 65534)
    writer.add_int16("i16", -32767)
    writer.add_uint32("u32", 2**32 - 2)
    writer.add_int32("i32", 7)
    writer.add_uint64("u64", 2**64 - 2)
    writer.add_int64("i64", -(2**63) + 1)
    writer.add_float32("f32", 10000)
    writer.add_float64("f64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("__proto__", "\ufeffcaf\u00e9 \U0001f999")
    writer.add_array("tokens", ["a", "", "\u2581b"])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("nested", [[1, 2], ["x"]])
    for dtype, label in [(np.float32, "f32"), (np.float16, "f16"), (np.float64, "f64"), (np.int8, "i8"),
                         (np.int16, "i16"), (np.int32, "i32"), (np.int64, "i64")]:
        writer.add_tensor(label, np.arange(-2, 4).astype(dtype).reshape(2, 3))
    # gguf-py leaves quantised blocks little-endian, so a big-endian file gets its scales swapped here.
    blocks = gguf.quants.quantize(np.array([[127, *range(31)], [-254, *range(0, 62, 2)]], np.float32), Type.Q8_0)
    if options.get("endianess") == gguf.GGUFEndian.BIG:
        blocks[:, :2] = blocks[:, 1::-1].copy()
    writer.add_tensor("q8_0", blocks, raw_dtype=Type.Q8_0)
    finish(writer)


def write_safetensors():
    values = torch.arange(-2, 4).reshape(2, 3)
    dtypes = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64,
              "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool,
              "u8": torch.uint8, "u16": torch.uint16, "u32": torch.uint32}
    tensors = {name: values.to(dtype).clone() for name, dtype in dtypes.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, OUT / "sample.safetensors", metadata={"format": "pt"})

    sharded = OUT / "sharded"
    sharded.mkdir(exist_ok=True)
    save_torch_state_dict({name: torch.full((4,), float(i)) for i, name in enumerate("abc")}, sharded, max_shard_size=32)
    (sharded / "config.json").write_text(json.dumps({"model_type": "sample"}) + "\n")
    torch.save({"a": torch.zeros(1)}, OUT / "pytorch_model.bin")


OUT.mkdir(parents=True, exist_ok=True)
write_codecs()
write_sample("sample.gguf")
write_sample("aligned-128.gguf", alignment=128)
write_sample("big-endian.gguf", endianess=gguf.GGUFEndian.BIG)
write_sample("split.gguf", split_max_tensors=5, small_first_shard=True)
write_safetensors()
