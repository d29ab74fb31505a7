export { type Comparison, compare, type Tolerance } from "./api/compare.js";
export type { ArangeOptions, DTypeOption, NestedNumbers } from "./api/creation.js";
export { arange, concat, full, ones, stack, tensor, where, zeros } from "./api/creation.js";
export { type CustomOp, customOp } from "./api/custom-op.js";
export type {
  Device,
  DeviceInfo,
  DeviceOptions,
  DeviceStats,
  Feed,
  Input,
  LoadOptions,
  PlanSummary,
  Program,
  RunArguments,
  RunOptions,
  VariableOptions,
} from "./api/device.js";
export { openDevice, Variable, Weights } from "./api/device.js";
export * from "./api/functional.js";
export type { GradientRule, Gradients } from "./api/grad.js";
export { checkpoint, customGradient, grad, stopGradient } from "./api/grad.js";
export { toDot } from "./api/graphviz.js";
export type {
  Converted,
  DTypeOf,
  HostBytes,
  HostData,
  HostTensor,
  HostValues,
  NumberArray,
  Result,
} from "./api/host-tensor.js";
export type { Nested } from "./api/nested.js";
export type { OpProfile, Profile } from "./api/profile.js";
export * from "./api/random.js";
export * from "./api/recurrent.js";
export { type ScanOptions, scan } from "./api/scan.js";
export * from "./api/spatial.js";
export * from "./api/spectral.js";
export type { Axes, PadOptions, ReduceOptions, Sorted, SortOptions } from "./api/tensor.js";
export { Tensor } from "./api/tensor.js";
export type { Results, Tensors } from "./api/trace.js";
export type { AdapterInfo } from "./backends/backend.js";
export type { BackendName } from "./backends/select.js";
export type { ErrorCode } from "./base/errors.js";
export { GgmlError } from "./base/errors.js";
export { setWorkerUrl } from "./base/host/worker-url.js";
export type { ArrayOf } from "./dtypes/arrays.js";
export type { DType, TensorInfo, TensorSource } from "./dtypes/layout.js";
export type { GradientCheckOptions, GradientMismatch, GradientReport } from "./testing/check-gradients.js";
export { checkGradients } from "./testing/check-gradients.js";
