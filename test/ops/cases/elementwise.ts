import { type Tensor, where } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  "gelu tanh": (x) => x.gelu({ approximate: "tanh" }),
  "add number": (x) => x.add(1.5),
  "sub whole number": (x) => x.sub(3),
  "mul number": (x) => x.mul(-0.1),
  "div number": (x) => x.div(3),
  ...Object.fromEntries([-2, -1, -0.5, 0.5, 1, 2, 3, 4].map((power) => [`pow ${power}`, (x: Tensor) => x.pow(power)])),
  "maximum number": (x) => x.maximum(0),
  "gt number": (x) => x.gt(0.5),
  "eq number": (x) => x.eq(0.1),
  clamp: (x) => x.clamp({ min: -1, max: 0.5 }),
  "clamp min": (x) => x.clamp({ min: 0 }),
  "clamp tensors": (x, low, high) => x.clamp({ min: low.neg(), max: high }),
  where,
  "where number": (condition, x) => where(condition, x, -2),
  "where numbers": (condition) => where(condition, 1, -Infinity),
  "to f32": (x) => x.to("f32"),
  "to f16": (x) => x.to("f16"),
  "to bf16": (x) => x.to("bf16"),
  "to i32": (x) => x.to("i32"),
  "to bool": (x) => x.to("bool"),
  "elu 0.3": (x) => x.elu(0.3),
  "leakyRelu 2": (x) => x.leakyRelu(2),
  "grad of elu, softplus and hardswish": gradientOf((x) => x.elu().add(x.softplus()).add(x.hardswish())),
};
