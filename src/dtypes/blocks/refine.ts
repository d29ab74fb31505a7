/** Importance for blocks of 32 evenly spaced levels, whose encoders otherwise take their scale from the extremes. */
import { fromF16Bits, toF16Bits } from "../half.js";
import { type BlockFormat, readScale, writeScale } from "./format.js";
import { blockCodes, type Packing } from "./packing.js";
import { GroupSearch, wholeLevels } from "./search.js";

/** How far a trial lets an extreme value pass the last level, in steps. */
const OVERHANGS = [-0.8, -0.4, 0, 0.4, 0.8];

const asF16 = (value: number): number => fromF16Bits(toF16Bits(value));

/**
 * Given weights, encodes as `format` does, then searches, and keeps whichever has the less weighted error. The block
 * starts with an f16 scale. Levels that start at zero have the f16 least value after it.
 */
export function refinedByWeights(least: number, greatest: number, packing: Packing, format: BlockFormat): BlockFormat {
  const search = new GroupSearch(wholeLevels(least, greatest), 32);
  const hasOffset = least === 0;
  const trials = Float64Array.from(
    hasOffset
      ? OVERHANGS.flatMap((bottom) => OVERHANGS.flatMap((top) => [bottom, top]))
      : OVERHANGS.flatMap((overhang) => [least - overhang, greatest + overhang]),
  );
  return {
    ...format,
    encode(values: Float32Array, first: number, bytes: Uint8Array, at: number, weights?: Float32Array): boolean {
      const fits = format.encode(values, first, bytes, at);
      if (!fits || weights === undefined) return fits;
      search.load(values, first, weights, 0);
      if (hasOffset) search.fitScaleAndOffset(trials);
      else search.fitScale(trials);
      const scale = asF16(search.scale);
      const offset = asF16(search.offset);
      const plainError = search.errorAt(readScale(bytes, at), hasOffset ? -readScale(bytes, at + 2) : 0);
      if (Number.isFinite(scale + offset) && search.errorAt(scale, offset) < plainError) {
        writeScale(scale, bytes, at);
        if (hasOffset) writeScale(-offset, bytes, at + 2);
        search.writeCodes(scale, offset, blockCodes, 0);
        packing.pack(blockCodes, bytes, at);
      }
      return true;
    },
  };
}
