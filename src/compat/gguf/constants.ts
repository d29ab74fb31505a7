// gguf.h: its macros, and `enum gguf_type`.
export {
  ALIGNMENT_KEY as GGUF_KEY_GENERAL_ALIGNMENT,
  DEFAULT_ALIGNMENT as GGUF_DEFAULT_ALIGNMENT,
  MAGIC as GGUF_MAGIC,
} from "../../formats/gguf/format.js";

export const GGUF_VERSION = 3;

export const GGUF_TYPE_UINT8 = 0;
export const GGUF_TYPE_INT8 = 1;
export const GGUF_TYPE_UINT16 = 2;
export const GGUF_TYPE_INT16 = 3;
export const GGUF_TYPE_UINT32 = 4;
export const GGUF_TYPE_INT32 = 5;
export const GGUF_TYPE_FLOAT32 = 6;
export const GGUF_TYPE_BOOL = 7;
export const GGUF_TYPE_STRING = 8;
export const GGUF_TYPE_ARRAY = 9;
export const GGUF_TYPE_UINT64 = 10;
export const GGUF_TYPE_INT64 = 11;
export const GGUF_TYPE_FLOAT64 = 12;
export const GGUF_TYPE_COUNT = 13;
