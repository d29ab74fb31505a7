/** `ggml-ts/gguf`: model files. GGUF, safetensors, the Hugging Face hub, and converting between dtypes. */
export { type ConvertOptions, convertToGguf, type MergeOptions, mergeAdapter } from "./convert/index.js";
export * from "./tensor-files.js";
