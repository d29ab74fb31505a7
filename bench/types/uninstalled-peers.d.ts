// Untyped stand-ins, so that the rest of the benchmark can be checked without installing 500 MB of peers.
declare module "@jax-js/jax";
declare module "@tensorflow/tfjs-backend-wasm";
declare module "@tensorflow/tfjs-core";
declare module "@wllama/wllama";
declare module "onnxruntime-node";
declare module "onnxruntime-web/webgpu";
