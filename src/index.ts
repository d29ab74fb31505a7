export * from "./api/attention.js";
export { type Comparison, compare, type Tolerance } from "./api/compare.js";
export type { ArangeOptions, DTypeOption, NestedNumbers } from "./api/creation.js";
export { arange, full, ones, tensor, zeros } from "./api/creation.js";
export { type CustomOp, customOp } from "./api/custom-op.js";
export type { Device, DeviceInfo, DeviceOptions, DeviceStats, VariableOptions } from "./api/device.js";
export { openDevice } from "./api/device.js";
export type { LossOptions } from "./api/functions.js";
export { concat, crossEntropy, stack, where } from "./api/functions.js";
export type { GradientRule, Gradients } from "./api/grad.js";
export { checkpoint, customGradient, grad, stopGradient } from "./api/grad.js";
export { toDot } from "./api/graphviz.js";
export type { DTypeOf, HostBytes, HostData, HostTensor, HostValues, NumberArray, Result } from "./api/host-tensor.js";
export * from "./api/linear-algebra.js";
export * from "./api/norms.js";
export type { OpProfile, Profile } from "./api/profile.js";
export type {
  Feed,
  Input,
  PlanSummary,
  Program,
  Results,
  RunArguments,
  RunOptions,
  Tensors,
} from "./api/program.js";
export * from "./api/random.js";
export * from "./api/rope.js";
export * from "./api/sequences.js";
export * from "./api/spatial.js";
export type { Axes, Converted, PadOptions, ReduceOptions, Sorted, SortOptions } from "./api/tensor.js";
export { Tensor } from "./api/tensor.js";
export { Variable } from "./api/variable.js";
export type { LoadOptions } from "./api/weights.js";
export { Weights } from "./api/weights.js";
export type { AdapterInfo } from "./backends/backend.js";
export type { BackendName } from "./backends/select.js";
export type { ErrorCode } from "./base/errors.js";
export { GgmlError } from "./base/errors.js";
export { setWorkerUrl } from "./base/host/worker-url.js";
export type { ArrayOf } from "./dtypes/arrays.js";
export type { DType, TensorInfo, TensorSource } from "./dtypes/layout.js";
export type { GradientCheckOptions, GradientMismatch, GradientReport } from "./testing/check-gradients.js";
export { checkGradients } from "./testing/check-gradients.js";
