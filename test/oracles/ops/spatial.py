"""What PyTorch computes for convolution, pooling and resizing. See op_fixture.py."""

import json
import re
from math import nan

import torch.nn.functional as F
from torch import float16 as f16, float32 as f32, float64 as f64

from op_fixture import given, gradient_of, integers, op, save
from op_fixture import normal as r


def snake(name):
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def call(name, cases, *args, second=False, **options):
    """The case's name spells out the call, so that the tests need no second list of arguments."""

    def function(*inputs):
        if name.startswith("conv"):
            inputs = [x.float() if x.dtype == f16 else x for x in inputs]
        named = {snake(key): value for key, value in options.items()}
        # PyTorch pads unevenly only in a separate step.
        if isinstance(named.get("padding"), list) and isinstance(named["padding"][0], list):
            inputs = [F.pad(inputs[0], sum(reversed(named.pop("padding")), [])), *inputs[1:]]
        return getattr(F, snake(name))(*inputs, *args, **named)

    title = f"{name} {json.dumps([*args, options])}"
    op(title, function, *cases)
    if second:
        op(f"grad of {title}", gradient_of(lambda *inputs: function(*inputs).square()), cases[0])


IMAGE = [r(2, 2, 5, 6)]

call("conv2d", [[*IMAGE, r(3, 2, 2, 3), r(3)], [r(2, 4, 4), r(2, 2, 3, 3)], [r(0, 2, 4, 4), r(2, 2, 2, 2)]], second=True)
call("conv2d", [[*IMAGE, r(3, 2, 3, 2, dtype=f16)], [r(2, 1, 4, 5, dtype=f64), r(2, 1, 2, 2, dtype=f64)]], padding="same")
call("conv2d", [[r(2, 2, 6, 7), r(2, 2, 3, 2)]], stride=[2, 1], padding=[1, 2], dilation=[1, 3])
call("conv2d", [[r(2, 4, 3, 4), r(6, 2, 2, 2), r(6)], [*IMAGE, r(4, 1, 2, 2)]], groups=2)
call("conv2d", [[*IMAGE, r(2, 1, 3, 3), r(2)], [r(0, 2, 3, 3), r(2, 1, 3, 3)]], groups=2, padding=1, second=True)
call("conv2d", [[r(2, 2, 7, 6), r(2, 1, 2, 3)]], groups=2, stride=[3, 2], padding=[3, 0], dilation=[2, 1], second=True)
call("conv2d", [[r(2, 2, 4, 5, dtype=f16), r(2, 1, 2, 2, dtype=f16)]], groups=2, padding="same")
call("conv2d", [[r(2, 2, 6, 9), r(2, 2, 4, 6)]], stride=[2, 3], padding=1, second=True)
call("conv3d", [[r(2, 2, 3, 4, 4), r(2, 2, 2, 3, 2), r(2)]], stride=[1, 2, 2], padding=[1, 0, 1])

call("convTranspose1d", [[r(2, 3, 5), r(3, 2, 3), r(2)], [r(2, 4), r(2, 1, 2)], [r(0, 2, 4), r(2, 3, 2)]], second=True)
call("convTranspose1d", [[r(2, 4, 5), r(4, 3, 4)], [r(2, 2, 5), r(2, 1, 4)]], stride=3, padding=2, outputPadding=1, groups=2)
call("convTranspose1d", [[r(2, 2, 4), r(2, 2, 3)], [r(2, 1, 4), r(1, 1, 3)]], dilation=3, padding=1, outputPadding=2)
call("convTranspose1d", [[r(2, 2, 5), r(2, 2, 8)]], stride=4, padding=2)
call("convTranspose2d", [[r(2, 2, 3, 2), r(2, 2, 3, 2), r(2)]], stride=[2, 3], padding=[1, 0], outputPadding=[1, 2])
call("convTranspose2d", [[r(2, 2, 3, 3), r(2, 1, 2, 2)]], stride=2, dilation=[1, 2], groups=2, second=True)

TIES = [integers(-1, 1, 2, 2, 5, 6, dtype=f32)]
call("maxPool1d", [[r(2, 2, 9)], [r(2, 7, dtype=f16)]], 3, stride=2, padding=1, dilation=2)
call("maxPool1d", [[r(2, 2, 5)], [r(2, 2, 6)]], 2, padding=1, ceilMode=True)
call("maxPool2d", [IMAGE, TIES, [r(2, 4, 4)], [r(0, 2, 4, 4)]], 2, second=True)
call("maxPool2d", [IMAGE, TIES], [3, 2], stride=[2, 1], padding=1)
call("maxPool2d", [IMAGE, [r(2, 1, 2, 2)]], 3, stride=2, ceilMode=True)
call("avgPool1d", [[r(2, 2, 9)], [r(2, 7, dtype=f16)]], 3, stride=2, padding=1)
call("avgPool2d", [IMAGE, [r(0, 2, 4, 4)]], 2, second=True)
for counted in True, False:
    call("avgPool2d", [IMAGE], [2, 3], stride=2, padding=1, ceilMode=True, countIncludePad=counted)
call("adaptiveAvgPool1d", [[r(2, 2, 7)], [r(2, 6)], [r(2, 2, 2)]], 3)
call("adaptiveAvgPool2d", [IMAGE, [r(0, 2, 4, 4)]], [3, 4], second=True)
call("adaptiveAvgPool2d", [IMAGE], 1)

SMALL = [r(2, 2, 3, 4)]
for mode in "nearest", "nearest-exact", "area", "bilinear", "bicubic":
    call("interpolate", [[r(2, 1, 3, 7)]], size=[5, 3], mode=mode)
    call("interpolate", [SMALL], scaleFactor=[1.5, 0.7], mode=mode)
call("interpolate", [SMALL, [r(2, 1, 2, 2, dtype=f16)]], scaleFactor=2)
for mode in "bilinear", "bicubic":
    call("interpolate", [SMALL, [r(2, 1, 1, 2)]], size=[4, 1], mode=mode, alignCorners=True, second=True)
    for aligned in False, True:
        call("interpolate", [[r(2, 1, 3, 11)]], size=[5, 3], mode=mode, antialias=True, alignCorners=aligned)
call("interpolate", [[r(2, 2, 4)]], size=9, mode="linear")
call("interpolate", [[r(2, 1, 2, 3, 4)]], size=[3, 2, 5], mode="trilinear")

call("unfold", [SMALL, [r(2, 3, 3)], [r(0, 2, 3, 3)]], [2, 3], stride=[2, 1], padding=1, dilation=[2, 1], second=True)
call("fold", [[r(2, 12, 8)], [r(6, 8)]], [3, 4], [2, 3], stride=[2, 1], padding=1, dilation=[2, 1], second=True)

VOLUME = [r(2, 1, 3, 4, 5)]
call("conv1d", [[r(2, 2, 6), r(2, 1, 4), r(2)]], padding=[[3, 0]], groups=2, second=True)
call("conv2d", [[*SMALL, r(2, 2, 3, 2)]], padding=[[0, 1], [4, 2]], stride=[2, 1])
call("conv2d", [[*SMALL, r(2, 2, 3, 2)]], padding="valid", stride=2)
call("conv3d", [[*VOLUME, r(2, 1, 2, 3, 4)]], padding="same", dilation=[3, 1, 1])
call("maxPool3d", [VOLUME, [integers(-1, 1, 2, 3, 4, 5, dtype=f32)]], [2, 3, 2], stride=[1, 2, 1], padding=1, second=True)
call("maxPool3d", [VOLUME], 2, dilation=[1, 2, 1], ceilMode=True)
for counted in True, False:
    call("avgPool3d", [VOLUME], [2, 3, 3], stride=2, padding=1, ceilMode=True, countIncludePad=counted)
call("adaptiveAvgPool3d", [VOLUME], [2, 3, 2])

# A NaN takes the gradient, and long windows are pooled in several passes.
NANS = [given([[[[1, nan, 2, 5], [3, 0, nan, 4], [nan, 7, 1, 1], [2, 2, 6, 0]]]] * 2)]
call("maxPool2d", [NANS], 2, stride=2)
call("maxPool2d", [NANS], 2, stride=1)
call("maxPool2d", [[integers(-9, 9, 2, 1, 9, 8, dtype=f32)]], 13, stride=1, padding=6, second=True)
call("maxPool1d", [[integers(-9, 9, 2, 1, 90, dtype=f32)]], 37, stride=2, padding=5, dilation=2)
call("avgPool1d", [[r(2, 1, 50)]], 37, stride=2, padding=9, countIncludePad=False, second=True)

save()
