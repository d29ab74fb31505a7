// The codecs of the unquantised dtypes.
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "./half.js";
import type { PlainDType } from "./layout.js";

export type FloatArray = Float32Array | Float64Array;

/** Each type has loops of its own, so that the JIT can inline its accessors. */
interface PlainFormat {
  decode(data: DataView, values: FloatArray): void;
  encode(values: FloatArray, data: DataView): void;
}

const WORD = 2 ** 32;

/** DataView's integer setters truncate toward zero, wrap, and turn NaN and the infinities into 0. */
export const PLAIN_FORMATS: Readonly<Record<PlainDType, PlainFormat>> = {
  bool: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getUint8(i) === 0 ? 0 : 1;
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setUint8(i, values[i] === 0 ? 0 : 1);
    },
  },
  i8: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getInt8(i);
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setInt8(i, values[i]);
    },
  },
  i16: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getInt16(2 * i, true);
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setInt16(2 * i, values[i], true);
    },
  },
  i32: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getInt32(4 * i, true);
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setInt32(4 * i, values[i], true);
    },
  },
  i64: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) {
        values[i] = data.getInt32(8 * i + 4, true) * WORD + data.getUint32(8 * i, true);
      }
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) {
        const whole = Math.trunc(values[i]);
        data.setInt32(8 * i, whole, true);
        data.setInt32(8 * i + 4, Math.floor(whole / WORD), true);
      }
    },
  },
  f16: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = fromF16Bits(data.getUint16(2 * i, true));
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setUint16(2 * i, toF16Bits(values[i]), true);
    },
  },
  bf16: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = fromBf16Bits(data.getUint16(2 * i, true));
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setUint16(2 * i, toBf16Bits(values[i]), true);
    },
  },
  f32: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getFloat32(4 * i, true);
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setFloat32(4 * i, values[i], true);
    },
  },
  f64: {
    decode(data: DataView, values: FloatArray): void {
      for (let i = 0; i < values.length; i++) values[i] = data.getFloat64(8 * i, true);
    },
    encode(values: FloatArray, data: DataView): void {
      for (let i = 0; i < values.length; i++) data.setFloat64(8 * i, values[i], true);
    },
  },
};
