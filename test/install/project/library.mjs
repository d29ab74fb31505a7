export * as ggml from "ggml-ts";
export * as blocks from "ggml-ts/blocks";
export * as compat from "ggml-ts/compat";
export * as gguf from "ggml-ts/gguf";
export * as models from "ggml-ts/models";
export * as train from "ggml-ts/train";
