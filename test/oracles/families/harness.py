"""Small random models of every text family, with transformers' logits and the GGUF files of llama.cpp's converter.

    python test/oracles/families/harness.py record [REGEX]   # writes test/fixtures/families, and fills the cache
    python test/oracles/families/harness.py cache [REGEX]    # fills the cache, and prints where each case is

To add a family, give a file named cases_*.py in this folder a dict CASES of `Case`s (see case.py and cases_dense.py),
`record` them, and commit the fixtures. The tests find each case by its fixture:

- test/models/families.test.ts draws the same weights again, and needs no Python.
- test/heavy/families.test.ts uses transformers' own folder, the GGUF files, and llama.cpp.

GGML_TS_FAMILIES=REGEX chooses the cases in both. The cache follows the hash of this file and of the case's.
"""

import hashlib
import importlib
import importlib.util
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
FIXTURES = HERE.parent.parent / "fixtures"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
# A fixture keeps every STRIDEth logit: about two of each token's.
STRIDE = 149


def uniform(seed, count):
    """From 0 up to 1, by MurmurHash3's finaliser. test/models/families.ts has the same."""
    import numpy as np

    x = np.arange(count, dtype=np.uint32) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)) / 2**32


def draw(seed, dtype, shape, low, high):
    import numpy as np
    import torch

    values = (low + (high - low) * uniform(seed, int(np.prod(shape)))).reshape(shape)
    if dtype == "U8":
        return torch.from_numpy(values.astype(np.uint8))
    values = values.astype(np.float32)
    if dtype == "F32":
        return torch.from_numpy(values)
    return torch.from_numpy((values.view(np.uint32) >> 16).astype(np.uint16)).view(torch.bfloat16)


def range_of(case, name, initial):
    """The usual initialisation leaves biases at 0, norms at 1 and attention flat, which would hide most mistakes."""
    for pattern, bounds in case.ranges.items():
        if re.search(pattern, name):
            return bounds
    if initial.ndim < 2 or name.endswith("bias"):
        centre = round(initial.float().mean().item(), 1)
        return round(centre - 0.4, 1), round(centre + 0.4, 1)
    bound = round(2 / initial.shape[-1] ** 0.5, 2)
    return -bound, bound


def save_model(case, folder):
    """Returns each tensor's dtype, shape and range, in the order of their seeds."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(case.config)))
    getattr(transformers, case.auto_class).from_config(config).to(getattr(torch, case.dtype)).save_pretrained(folder)
    saved, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    case.edit(saved, tensors)
    dtypes = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}
    recipes = {
        name: [dtypes[tensor.dtype], list(tensor.shape), *range_of(case, name, tensor)]
        for name, tensor in sorted(tensors.items())
    }
    drawn = {name: draw(seed, *recipe) for seed, (name, recipe) in enumerate(recipes.items())}
    save_file(drawn, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    (folder / "generation_config.json").unlink(missing_ok=True)
    shutil.copy(FIXTURES / "models" / "llama-tied" / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return saved, recipes


def compute_logits(case, folder):
    import torch
    import transformers

    model, report = getattr(transformers, case.auto_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **case.loading
    )
    assert not report["missing_keys"], report
    # Tokens 0 to 2 are special, and a multimodal model's placeholders lie at 300 and above.
    tokens = torch.from_numpy(3 + 297 * uniform(-1, case.length)).long()[None]
    lengths = {"logits": case.length, "shortLogits": case.short_length}
    with torch.no_grad():
        return {key: model(tokens[:, :n], use_cache=True).logits[0].contiguous() for key, n in lengths.items() if n}


@cache
def converter(version):
    """convert_hf_to_gguf.py from this version of llama-cpp-python, with its own gguf-py."""
    root = CACHE / f"ggml-ts-converter-{version}"
    assert root.is_dir(), f"{root} is missing; run .ci/install-tools"
    packages = lambda: {name: m for name, m in sys.modules.items() if name.split(".")[0] in ("gguf", "conversion")}
    for name in packages():
        del sys.modules[name]
    sys.path[:0] = [str(root), str(root / "gguf-py")]
    spec = importlib.util.spec_from_file_location("convert_hf_to_gguf", root / "convert_hf_to_gguf.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    # The converter knows a pre-tokenizer only by the ids that a published vocabulary gives, and expects each family's
    # own kind of vocabulary. Ours is a small one with SmolLM's pre-tokenizer, so say that. Nothing else is changed.
    text_model = sys.modules.get("conversion.base", script).TextModel
    construct = text_model.__init__

    def with_our_vocabulary(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda tokenizer: "smollm"

    text_model.__init__ = with_our_vocabulary
    return script


def convert(case, version, folder):
    source = folder / "model"
    if case.edit_for_converter:
        source = shutil.copytree(source, folder / "for-converter", dirs_exist_ok=True)
        config = json.loads((source / "config.json").read_text())
        case.edit_for_converter(config)
        (source / "config.json").write_text(json.dumps(config))
    output = folder / f"{version}.gguf"
    sys.argv = ["convert", str(source), "--outtype", "f32", "--outfile", str(output), *case.converters[version]]
    converter(version).main()


def build(case, folder):
    from safetensors.torch import save_file

    config, tensors = save_model(case, folder / "model")
    logits = compute_logits(case, folder / "model")
    save_file(logits, folder / "expected.safetensors")
    fixture = {
        "config": config,
        "tensors": tensors,
        "length": case.length,
        "stride": STRIDE,
        **{key: [round(value, 6) for value in each.flatten()[::STRIDE].tolist()] for key, each in logits.items()},
        "shortLength": case.short_length,
        "converters": list(case.converters),
        "llamaCpp": list(case.llama_cpp),
        "llamaCppLength": case.llama_cpp_length or case.length,
        "llamaCppTolerance": case.llama_cpp_tolerance,
        "refused": case.refused,
        **({"converterKeepsWindow": True} if case.converter_keeps_window else {}),
    }
    lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in fixture.items()]
    (folder / "fixture.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def find_cases(pattern):
    shared = b"".join(path.read_bytes() for path in [Path(__file__), HERE / "case.py", HERE.parent / "requirements.txt"])
    for path in sorted(HERE.glob("cases_*.py")):
        digest = hashlib.sha256(shared + path.read_bytes()).hexdigest()[:12]
        for name, case in importlib.import_module(path.stem).CASES.items():
            if re.search(pattern, name):
                yield name, case, CACHE / "ggml-ts-families" / name / digest


def fill_cache(cases):
    missing = [(name, case, folder) for name, case, folder in cases if not folder.exists()]
    if not missing:
        return
    os.environ.update(TQDM_DISABLE="1", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="ggml-ts-families.") as scratch:
        for name, case, _ in missing:
            print(name, file=sys.stderr)
            build(case, Path(scratch, name))
        # One converter at a time, since each has its own `gguf` package.
        for version in sorted({version for _, case, _ in missing for version in case.converters}):
            for name, case, _ in missing:
                if version in case.converters:
                    print(f"{name}: converter {version}", file=sys.stderr)
                    convert(case, version, Path(scratch, name))
        for name, _, folder in missing:
            folder.parent.mkdir(parents=True, exist_ok=True)
            for old in folder.parent.iterdir():
                if time.time() - old.stat().st_mtime > 24 * 3600:
                    shutil.rmtree(old, ignore_errors=True)
            if not folder.exists():
                Path(scratch, name).rename(folder)


if __name__ == "__main__":
    mode, pattern = [*sys.argv[1:], ""][:2]
    assert mode in ("record", "cache"), __doc__
    cases = list(find_cases(pattern))
    fill_cache(cases)
    if mode == "record":
        for name, _, folder in cases:
            shutil.copy(folder / "fixture.json", FIXTURES / "families" / f"{name}.json")
    print(json.dumps({name: str(folder) for name, _, folder in cases}))
