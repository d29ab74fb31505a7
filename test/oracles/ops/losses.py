"""What PyTorch computes for the losses family. A case's name lists its options. See op_fixture.py."""

from math import inf

import torch
import torch.nn.functional as F
from torch import float16 as f16, float64 as f64, int64 as i64

from op_fixture import booleans, given, gradient_of, indices, op, positive, save
from op_fixture import normal as r

WEIGHT = [0.5, 2, 0, 1.25]


def probabilities(*shape, dtype=torch.float32):
    return lambda rng: torch.tensor(rng.uniform(0, 1, shape)).to(dtype)


def cross_entropy(words):
    def function(logits, target):
        x = logits if logits.dtype == f64 else logits.float()
        losses = F.cross_entropy(
            x.reshape(-1, 4),
            target.reshape(-1, 4) if target.is_floating_point() else target.long().flatten(),
            weight=torch.tensor(WEIGHT, dtype=x.dtype) if "weighted" in words else None,
            ignore_index=1 if "ignoring" in words else -100,
            label_smoothing=0.2 if "smoothed" in words else 0,
            reduction=words[0],
        )
        return losses.reshape(x.shape[:-1]) if words[0] == "none" else losses

    return function


for reduction in "mean", "sum", "none":
    for options in [], ["weighted"], ["smoothed"], ["weighted", "smoothed"]:
        words = [reduction, *options]
        PADDED = [r(2, 3, 4), indices([[3, -100, 1], [2, 0, -100]])]
        op(f"crossEntropy {', '.join(words)}, padded", cross_entropy(words), PADDED, [r(3, 4), probabilities(3, 4)])
        words = [*words, "ignoring"]
        op(f"crossEntropy {', '.join(words)}", cross_entropy(words), [r(5, 4), indices([3, 1, 0, 2, 1], i64)], [r(2, 4), indices([1, 1])])
ALL = ["mean", "weighted", "smoothed", "ignoring"]
op(f"crossEntropy {', '.join(ALL)}", cross_entropy(ALL), *[[r(3, 4, dtype=dtype), indices([3, 1, 0])] for dtype in (f16, f64)], [r(4), indices(3)])
op("crossEntropy none, smoothed, padded", cross_entropy(["none", "smoothed"]), [given([[1, -inf, 2, 0]] * 2), indices([2, -100])], edge=True)
op("grad of crossEntropy with every option", gradient_of(cross_entropy(ALL)), [r(3, 4), indices([3, 1, 0])])


def binary(reduction):
    def function(x, y, *scales):
        """PyTorch has no gradient for its own weights, so they scale the two classes' losses here."""
        weight, pos_weight = scales or (1, 1)
        y = y.to(x.dtype)
        losses = -weight * (pos_weight * y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x))
        result = losses if reduction == "none" else getattr(losses, reduction)()
        named = dict(zip(["weight", "pos_weight"], [scale.detach() for scale in scales]))
        own = F.binary_cross_entropy_with_logits(x, y, reduction=reduction, **named)
        torch.testing.assert_close(result, own)
        return result if scales else own

    return function


for reduction in "mean", "sum", "none":
    PLAIN = [r(2, 9), probabilities(2, 9)]
    op(f"binaryCrossEntropyWithLogits {reduction}", binary(reduction), PLAIN, PLAIN + [positive(2, 1), positive(9)], [r(), probabilities()])
op("binaryCrossEntropyWithLogits mean", binary("mean"), [given([0, 0, 200, -200, 200, -200]), given([0, 1, 0, 0, 1, 1])], [r(5), booleans(5)], [r(3, dtype=f64), probabilities(3, dtype=f64)])
op("grad of binaryCrossEntropyWithLogits", gradient_of(binary("mean")), [r(2, 3), probabilities(2, 3)])

save()
