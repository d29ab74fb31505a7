import { GgmlError } from "../base/errors.js";
import { DTYPES, type DType, LAYOUTS } from "../dtypes/layout.js";

const BY_ID = new Map(DTYPES.map((dtype) => [LAYOUTS[dtype].ggmlId, dtype]));

/** The dtype for one of the `GGML_TYPE_*` numbers. */
export function dtypeOf(type: number): DType {
  const dtype = typeof type === "number" ? BY_ID.get(type) : undefined;
  if (dtype !== undefined) return dtype;
  throw new GgmlError(
    "DTYPE",
    `${String(type)} is not a type that ggml has today; use a constant such as GGML_TYPE_F32`,
  );
}

export function typeOf(dtype: DType): number {
  const { ggmlId } = LAYOUTS[dtype];
  if (ggmlId !== undefined) return ggmlId;
  throw new GgmlError("DTYPE", `ggml has no type for ${dtype}`);
}
