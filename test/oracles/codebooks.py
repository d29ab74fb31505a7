"""Recovers the codebooks by decoding probe blocks with gguf-py, and writes src/dtypes/blocks/codebook-data.ts."""

import base64
import textwrap
from pathlib import Path

import gguf
import numpy as np

F16_ONE = {0: 0x00, 1: 0x3C}


def probe(name, nonzero_bytes):
    """Decodes one block that is zero but for the given {offset: byte}."""
    dtype = gguf.GGMLQuantizationType[name]
    block = np.zeros(gguf.GGML_QUANT_SIZES[dtype][1], np.uint8)
    for offset, byte in nonzero_bytes.items():
        block[offset] = byte
    return gguf.dequantize(block, dtype)


def whole(values):
    assert np.array_equal(values, np.round(values))
    return np.asarray(values, int)


def grid(name, entries, width, high_bits_at, unit, shift=0):
    """Points a block's first index at each entry. With every sub-scale at zero, a weight is unit * (entry + shift)."""
    rows = [probe(name, {**F16_ONE, 2: i & 255, high_bits_at: i >> 8})[:width] / unit - shift for i in range(entries)]
    levels, codes = np.unique(whole(rows).flatten(), return_inverse=True)
    bits = (len(levels) - 1).bit_length()
    packed = np.packbits((codes[:, None] >> np.arange(bits)) & 1, bitorder="little")
    lines = textwrap.wrap(base64.b64encode(packed).decode(), 112)
    text = " +\n".join(f'    "{line}"' for line in lines)
    return f"export const {name} = {{\n  levels: {levels.tolist()},\n  codes:\n{text},\n}};\n"


def nibble_levels(constant, name, scale, first_code_at):
    levels = whole([probe(name, {**scale, first_code_at: code})[0] for code in range(16)])
    return f"export const {constant} = {levels.tolist()};\n"


parts = [
    "// Written by test/oracles/codebooks.py. A grid's `codes` index its `levels`, in as few bits as can, low bit first.\n",
    nibble_levels("IQ4", "IQ4_NL", F16_ONE, 2),
    nibble_levels("FP4", "MXFP4", {0: 128}, 1),
    grid("IQ1_S", 2048, 8, 34, 1, 1 / 8),
    grid("IQ2_XXS", 256, 8, 3, 1 / 8),
    grid("IQ2_XS", 512, 8, 3, 1 / 8),
    grid("IQ2_S", 1024, 8, 66, 1 / 8),
    grid("IQ3_XXS", 256, 4, 3, 1 / 4),
    grid("IQ3_S", 512, 4, 66, 1),
]
(Path(__file__).parents[2] / "src/dtypes/blocks/codebook-data.ts").write_text("\n".join(parts))
