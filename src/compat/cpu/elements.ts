// ggml-cpu.h: reading and writing elements, through any view. Each index is checked.
import { GgmlError } from "../../base/errors.js";
import { encode } from "../../dtypes/codec.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import { GGML_TYPE_F32, GGML_TYPE_I32 } from "../constants.js";
import { checkContext, denseTensor, type GgmlContext } from "../context.js";
import { giveMemory } from "../core/buffer.js";
import { bestDevice } from "../core/device.js";
import { checkPlain, getElement, setElement } from "../core/elements.js";
import { fillElements } from "../core/fill.js";
import { checkTensor, type GgmlTensor } from "../tensor.js";

/** The row that a flat index lies in. */
function rowOf(caller: string, tensor: GgmlTensor, i: number): number {
  const { ne } = checkTensor(caller, tensor);
  if (Number.isInteger(i) && i >= 0 && i < ne[0] * ne[1] * ne[2] * ne[3]) return Math.floor(i / ne[0]);
  throw new GgmlError("INDEX", `${caller}: element ${String(i)} lies outside ${tensor}`);
}

function getFlat(caller: string, tensor: GgmlTensor, i: number): number {
  const row = rowOf(caller, tensor, i);
  const { ne } = tensor;
  const plane = Math.floor(row / ne[1]);
  const i3 = Math.floor(plane / ne[2]);
  return getElement(caller, tensor, i - row * ne[0], row - plane * ne[1], plane - i3 * ne[2], i3);
}

function setFlat(caller: string, tensor: GgmlTensor, i: number, value: number): void {
  const row = rowOf(caller, tensor, i);
  const { ne } = tensor;
  const plane = Math.floor(row / ne[1]);
  const i3 = Math.floor(plane / ne[2]);
  setElement(caller, tensor, i - row * ne[0], row - plane * ne[1], plane - i3 * ne[2], i3, value);
}

function fill(caller: string, tensor: GgmlTensor, value: number): GgmlTensor {
  checkPlain(caller, checkTensor(caller, tensor));
  const element = new Uint8Array(LAYOUTS[tensor.dtype].blockBytes);
  encode(tensor.dtype, Float64Array.of(value), element);
  return fillElements(caller, tensor, element);
}

/** It has memory even in a context that gives none, where C aborts. */
function scalar(caller: string, ctx: GgmlContext, type: number, value: number): GgmlTensor {
  const tensor = checkContext(caller, ctx).adopt(denseTensor(type, [1]));
  if (tensor.storage === undefined) giveMemory(tensor, bestDevice());
  return fill(caller, tensor, value);
}

export function ggml_new_f32(ctx: GgmlContext, value: number): GgmlTensor {
  return scalar("ggml_new_f32", ctx, GGML_TYPE_F32, value);
}

export function ggml_new_i32(ctx: GgmlContext, value: number): GgmlTensor {
  return scalar("ggml_new_i32", ctx, GGML_TYPE_I32, value);
}

export function ggml_set_f32(tensor: GgmlTensor, value: number): GgmlTensor {
  return fill("ggml_set_f32", tensor, value);
}

export function ggml_set_i32(tensor: GgmlTensor, value: number): GgmlTensor {
  return fill("ggml_set_i32", tensor, Math.trunc(value));
}

export function ggml_get_f32_1d(tensor: GgmlTensor, i: number): number {
  return Math.fround(getFlat("ggml_get_f32_1d", tensor, i));
}

export function ggml_set_f32_1d(tensor: GgmlTensor, i: number, value: number): void {
  setFlat("ggml_set_f32_1d", tensor, i, value);
}

export function ggml_get_i32_1d(tensor: GgmlTensor, i: number): number {
  return getFlat("ggml_get_i32_1d", tensor, i) | 0;
}

export function ggml_set_i32_1d(tensor: GgmlTensor, i: number, value: number): void {
  setFlat("ggml_set_i32_1d", tensor, i, Math.trunc(value));
}

export function ggml_get_f32_nd(tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return Math.fround(getElement("ggml_get_f32_nd", checkTensor("ggml_get_f32_nd", tensor), i0, i1, i2, i3));
}

export function ggml_set_f32_nd(
  tensor: GgmlTensor,
  i0: number,
  i1: number,
  i2: number,
  i3: number,
  value: number,
): void {
  setElement("ggml_set_f32_nd", checkTensor("ggml_set_f32_nd", tensor), i0, i1, i2, i3, value);
}

export function ggml_get_i32_nd(tensor: GgmlTensor, i0: number, i1: number, i2: number, i3: number): number {
  return getElement("ggml_get_i32_nd", checkTensor("ggml_get_i32_nd", tensor), i0, i1, i2, i3) | 0;
}

export function ggml_set_i32_nd(
  tensor: GgmlTensor,
  i0: number,
  i1: number,
  i2: number,
  i3: number,
  value: number,
): void {
  setElement("ggml_set_i32_nd", checkTensor("ggml_set_i32_nd", tensor), i0, i1, i2, i3, Math.trunc(value));
}
