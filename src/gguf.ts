/** `ggml-ts/gguf`: model files. GGUF, safetensors, the Hugging Face hub, and converting between dtypes. */
export { type ConvertOptions, convertToGguf } from "./convert/convert.js";
export * from "./tensor-files.js";
