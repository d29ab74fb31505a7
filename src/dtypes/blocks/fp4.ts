// Microscaled 4-bit floats (E2M1), with a one-byte scale a group. The scales here are halved, as FP4_LEVELS are
// doubled.
import { FP4_LEVELS } from "./codebooks.js";
import { absMax, type BlockFormat } from "./format.js";

/** The nearest E2M1 code, indexed by `ceil(2 * magnitude)`. Ties round toward zero. */
const NEAREST = Uint8Array.from({ length: 25 }, (_, halves) =>
  FP4_LEVELS.findIndex((level, code) => code === 7 || halves <= level + FP4_LEVELS[code + 1]),
);

function nearestCode(value: number, scale: number): number {
  if (scale === 0) return 0;
  const code = NEAREST[Math.min(24, Math.ceil((2 * Math.abs(value)) / scale))];
  return code | (Number(value < 0 && code > 0) << 3);
}

/** Byte i holds value i in its low half, and value i + run in its high half. */
function decodeRun(
  run: number,
  scale: number,
  bytes: Uint8Array,
  at: number,
  values: Float32Array,
  first: number,
): void {
  for (let i = 0; i < run; i++) {
    values[first + i] = FP4_LEVELS[bytes[at + i] & 15] * scale;
    values[first + i + run] = FP4_LEVELS[bytes[at + i] >> 4] * scale;
  }
}

function encodeRun(
  run: number,
  scale: number,
  values: Float32Array,
  first: number,
  bytes: Uint8Array,
  at: number,
): void {
  for (let i = 0; i < run; i++) {
    bytes[at + i] = nearestCode(values[first + i], scale) | (nearestCode(values[first + i + run], scale) << 4);
  }
}

const E8M0_SCALES = Float64Array.from({ length: 256 }, (_, code) => 2 ** (code - 128));
/** The largest scale at which every level is a finite f32. */
const E8M0_MAX = 252;

/** The absmax's leading bit maps to level 8. */
function toE8M0(max: number): number {
  const exponent = Math.floor(Math.fround(Math.log2(max))) - 3;
  return Math.min(Math.max(exponent + 128, 0), E8M0_MAX);
}

/** An E8M0 scale, then 32 codes. */
export const mxfp4: BlockFormat = {
  method: { kind: "mxfp4", scales: E8M0_SCALES, scaleCode: toE8M0 },
  wideFields: [],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    decodeRun(16, E8M0_SCALES[bytes[at]], bytes, at + 1, values, first);
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    bytes[at] = toE8M0(absMax(values, first, 32));
    encodeRun(16, E8M0_SCALES[bytes[at]], values, first, bytes, at + 1);
    return true;
  },
};

/** ggml ignores the sign bit, and reads the positive NaN as zero. */
const E4M3_SCALES = Float64Array.from({ length: 256 }, (_, code) => {
  const exponent = (code >> 3) & 15;
  const significand = (code & 7) + (exponent > 0 ? 8 : 0);
  return code === 127 ? 0 : significand * 2 ** (Math.max(exponent, 1) - 11);
});
const E4M3_MAX = 126;
/** Half a step past the largest scale, which is 448. */
const E4M3_OVERFLOW = 464;

/** Rounds halves up. To give ggml's bytes, a subnormal never rounds up to a normal, and the top binade becomes 448. */
function toE4M3(value: number): number {
  if (value < 2 ** -6) return Math.min(7, Math.floor(Math.fround(value * 512 + 0.5)));
  const binade = 31 - Math.clz32(value * 64);
  const code = 8 * binade + Math.round((value * 512) / (1 << binade));
  return code < 120 ? code : E4M3_MAX;
}

/** Four E4M3 scales, then their groups of 16 codes. */
export const nvfp4: BlockFormat = {
  method: { kind: "nvfp4", scales: E4M3_SCALES, maxCode: E4M3_MAX, overflow: E4M3_OVERFLOW },
  wideFields: [],
  decode(bytes: Uint8Array, at: number, values: Float32Array, first: number): void {
    for (let group = 0; group < 4; group++) {
      decodeRun(8, E4M3_SCALES[bytes[at + group]], bytes, at + 4 + 8 * group, values, first + 16 * group);
    }
  },
  encode(values: Float32Array, first: number, bytes: Uint8Array, at: number): boolean {
    for (let group = 0; group < 4; group++) {
      const scale = Math.fround(absMax(values, first + 16 * group, 16) / 6);
      if (scale > E4M3_OVERFLOW) return false;
      bytes[at + group] = toE4M3(scale);
      encodeRun(8, E4M3_SCALES[bytes[at + group]], values, first + 16 * group, bytes, at + 4 + 8 * group);
    }
    return true;
  },
};
