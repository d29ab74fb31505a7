// Op cases for convolution, pooling and resizing.
import {
  adaptiveAvgPool1d,
  adaptiveAvgPool2d,
  adaptiveAvgPool3d,
  avgPool1d,
  avgPool2d,
  avgPool3d,
  conv1d,
  conv2d,
  conv3d,
  convTranspose1d,
  convTranspose2d,
  fold,
  interpolate,
  maxPool1d,
  maxPool2d,
  maxPool3d,
  unfold,
} from "../../api/spatial.js";
import { calling, callingEach, cases, f32, type OpCase, timed } from "../case.js";

const SIGNAL = f32(2, 4, 19);
const IMAGE = f32(2, 4, 7, 9);
const VOLUME = f32(2, 2, 4, 5, 6);
const SLIDING = { stride: 2, padding: 1 };

export const SPATIAL_CASES: readonly OpCase[] = [
  ...cases("conv1d SSM_CONV", [
    ...callingEach(conv1d, [SIGNAL, f32(3, 4, 3)], { ...SLIDING, dilation: 2 }),
    calling(conv1d, [SIGNAL, f32(4, 1, 4)], { groups: 4, padding: [[3, 0]] }),
    timed(calling(conv1d, [f32(1, 1, 297_328), f32(512, 1, 10)], { stride: 5 }), 10),
  ]),
  ...cases("conv2d CONV_2D_DW", [
    ...callingEach(conv2d, [IMAGE, f32(3, 4, 3, 2)], SLIDING),
    calling(conv2d, [IMAGE, f32(4, 1, 3, 3)], { groups: 4, padding: "same" }),
    timed(calling(conv2d, [f32(1, 64, 56, 56), f32(64, 64, 3, 3)], { padding: 1 }), 64 * 9),
  ]),
  ...cases("conv3d IM2COL_3D", [calling(conv3d, [VOLUME, f32(3, 2, 2, 3, 2)], SLIDING)]),
  ...cases("convTranspose1d", [calling(convTranspose1d, [SIGNAL, f32(4, 3, 3)], SLIDING)]),
  ...cases("convTranspose2d", [calling(convTranspose2d, [IMAGE, f32(4, 3, 3, 2)], SLIDING)]),
  ...cases("unfold IM2COL", callingEach(unfold, [IMAGE], 3, SLIDING)),
  ...cases("fold COL2IM_1D IM2COL_BACK", [calling(fold, [f32(2, 18, 20)], [7, 9], 3, SLIDING)]),
  ...cases("maxPool1d POOL_1D", [calling(maxPool1d, [SIGNAL], 3, SLIDING)]),
  ...cases("avgPool1d POOL_1D", [calling(avgPool1d, [SIGNAL], 3, SLIDING)]),
  ...cases("maxPool2d POOL_2D", [
    ...callingEach(maxPool2d, [IMAGE], 3, SLIDING),
    timed(calling(maxPool2d, [f32(8, 64, 56, 56)], 2)),
  ]),
  ...cases("avgPool2d POOL_2D", callingEach(avgPool2d, [IMAGE], 3, SLIDING)),
  ...cases("maxPool3d", [calling(maxPool3d, [VOLUME], 3, SLIDING)]),
  ...cases("avgPool3d", [calling(avgPool3d, [VOLUME], 3, SLIDING)]),
  ...cases("adaptiveAvgPool1d", [calling(adaptiveAvgPool1d, [SIGNAL], 5)]),
  ...cases("adaptiveAvgPool2d", [calling(adaptiveAvgPool2d, [IMAGE], [3, 4])]),
  ...cases("adaptiveAvgPool3d", [calling(adaptiveAvgPool3d, [VOLUME], [3, 2, 3])]),
  ...cases(
    "interpolate UPSCALE",
    ["nearest", "bilinear", "bicubic", "area"].map((mode) => calling(interpolate, [IMAGE], { size: [10, 5], mode })),
  ),
];
