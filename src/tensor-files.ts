// Reading, writing and quantising files of tensors: the part of `ggml-ts/gguf` that knows no architecture.
export { type ErrorCode, GgmlError } from "./base/errors.js";
export type { HostArray } from "./dtypes/arrays.js";
export type { DType, TensorInfo, TensorSource } from "./dtypes/layout.js";
export type { GgufType, GgufValue } from "./formats/gguf/format.js";
export type { GgufEntry, GgufMetadata, GgufMetadataInput } from "./formats/gguf/metadata.js";
export { type GgufInput, ggufValue } from "./formats/gguf/metadata.js";
export { type GgufFile, openGguf } from "./formats/gguf/open.js";
export {
  type GgufContents,
  type GgufShardOptions,
  type GgufWriteOptions,
  ggufBytes,
  writeGguf,
  writeGgufShards,
} from "./formats/gguf/write.js";
export type { Progress, TransferOptions } from "./formats/io/byte-source.js";
export type { FileSource } from "./formats/locate.js";
export {
  type ModelFolder,
  openModelFolder,
  openSafetensors,
  type SafetensorsFile,
} from "./formats/safetensors/open.js";
export type { UnknownTensor } from "./formats/tensors/lazy-tensor.js";
export { storedBytes } from "./formats/tensors/lazy-tensor.js";
export type { TensorFile, TensorValues } from "./formats/tensors/sources.js";
export { type ArrayTensor, tensorsOf } from "./formats/tensors/sources.js";
export { type ConvertTensorsOptions, convertTensors } from "./quantize/convert.js";
export type { QuantizeType } from "./quantize/mixes.js";
export {
  type QuantizedTensor,
  type QuantizeOptions,
  type QuantizeOutcome,
  type QuantizeReport,
  quantizeGguf,
} from "./quantize/model.js";
