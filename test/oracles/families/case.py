"""What a file of cases gives harness.py. Such a file imports torch only inside functions, so a cached run is instant."""

from dataclasses import dataclass, field
from typing import Callable

# No two dimensions are equal, so that no mix-up passes. The tokenizer has 303 tokens.
SIZES = dict(
    vocab_size=304,
    hidden_size=48,
    intermediate_size=80,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=2,
    max_position_embeddings=256,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)

# llama.cpp looks GELU up in a table of f16s.
F16_GELU = 2e-2


@dataclass
class Case:
    # The arguments of AutoConfig.for_model, with model_type.
    config: dict
    auto_class: str = "AutoModelForCausalLM"
    # How the weights are stored: float32 or bfloat16. transformers computes in f32.
    dtype: str = "float32"
    # Changes the saved config and tensors in place, as to a published checkpoint's spelling. Only the tensors' names,
    # shapes and dtypes (those above, or uint8) count: their values are drawn afterwards.
    edit: Callable[[dict, dict], None] = lambda config, tensors: None
    # Tensors whose names match a regex are drawn from its (low, high).
    ranges: dict = field(default_factory=dict)
    # More arguments of from_pretrained.
    loading: dict = field(default_factory=dict)
    # The prompt's length: more than any window, and than a chunk. From about 600, a window's ring wraps.
    length: int = 150
    # For LongRoPE: a sequence of at most this length has other logits than the start of a longer one.
    short_length: int | None = None

    # The versions of llama-cpp-python whose converters write a GGUF (0.3.38 or 0.3.23), each with its flags.
    converters: dict = field(default_factory=lambda: {"0.3.38": []})
    # Changes in place the config that those converters see, for spellings that they do not know.
    edit_for_converter: Callable[[dict], None] | None = None
    # The builds of llama.cpp that can run our GGUF. CI has only conda-forge's; the benchmark builds 1.0.
    llama_cpp: tuple = ("conda-forge", "1.0")
    # For how many tokens llama.cpp and its converter's GGUF follow transformers, where they ignore a window.
    llama_cpp_length: int | None = None
    # The converter's GGUF has the window all the same, so we follow transformers throughout with it.
    converter_keeps_window: bool = False
    # How far llama.cpp's logits may be from transformers'. Ours are always within 1e-4.
    llama_cpp_tolerance: float = 1e-4
    # A setting that llama.cpp cannot follow. Our converter must refuse it by this name, and no GGUF is tested.
    refused: str | None = None

    def __post_init__(self):
        if self.refused:
            self.converters, self.llama_cpp = {}, ()
