"""Writes test/fixtures/resnet18: small copies of two photos, and what timm's ResNet-18 makes of them and of a pattern.

    pip install timm pillow
    python test/oracles/resnet18.py FOLDER

FOLDER holds chelsea.png and coffee.png, from skimage/data in scikit-image.
"""

import json
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from huggingface_hub import hf_hub_download

OUT = Path(__file__).parent.parent / "fixtures" / "resnet18"
MODEL = "timm/resnet18.a1_in1k"


def pattern():
    """Exact in f32, so that the test can make the same tensor."""
    i = torch.arange(3 * 224 * 224)
    return ((i * i // 997 % 256 - 128) / 64).reshape(1, 3, 224, 224)


def main(photos):
    OUT.mkdir(exist_ok=True)
    model = timm.create_model("resnet18.a1_in1k").eval()
    model.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    save_file({"logits": model(pattern())}, OUT / "pattern.safetensors")

    expected = {}
    for name in ["chelsea", "coffee"]:
        photo = Image.open(photos / f"{name}.png").convert("RGB")
        photo.thumbnail((400, 400), Image.LANCZOS)
        photo.save(OUT / f"{name}.jpg", quality=75, optimize=True)
        top = model(transform(Image.open(OUT / f"{name}.jpg"))[None])[0].softmax(-1).topk(5)
        pairs = zip(top.indices.tolist(), top.values.tolist())
        expected[f"{name}.jpg"] = [{"label": labels[str(i)], "percent": round(100 * p, 3)} for i, p in pairs]
    (OUT / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    with torch.inference_mode():
        main(Path(sys.argv[1]))
