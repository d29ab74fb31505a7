import * as g from "ggml-ts/compat";
import { describe, expect, onTestFinished } from "vitest";

export function context(no_alloc = false): g.GgmlContext {
  const ctx = g.ggml_init({ no_alloc });
  onTestFinished(() => g.ggml_free(ctx));
  return ctx;
}

export function backendNamed(name: string): g.GgmlBackend {
  const backend = g.ggml_backend_init_by_name(name, null) as g.GgmlBackend;
  onTestFinished(() => g.ggml_backend_free(backend));
  return backend;
}

export function allocatorFor(backend: g.GgmlBackend): g.GgmlGraphAllocator {
  const galloc = g.ggml_gallocr_new(g.ggml_backend_get_default_buffer_type(backend));
  onTestFinished(() => g.ggml_gallocr_free(galloc));
  return galloc;
}

/** Declares the same tests for each backend. `open` gives one that lasts until the test ends. */
export function describeEachBackend(declare: (open: () => g.GgmlBackend, name: string) => void): void {
  for (const name of ["reference", "wasm", "native"]) {
    const isAbsent = g.ggml_backend_dev_by_name(name) === null;
    describe.skipIf(isAbsent)(isAbsent ? `${name}, which this machine lacks` : name, () =>
      declare(() => backendNamed(name), name),
    );
  }
}

export function write(tensor: g.GgmlTensor, values: readonly number[]): g.GgmlTensor {
  for (const [i, value] of values.entries()) g.ggml_set_f32_1d(tensor, i, value);
  return tensor;
}

export function read(tensor: g.GgmlTensor): number[] {
  return Array.from({ length: g.ggml_nelements(tensor) }, (_, i) => g.ggml_get_f32_1d(tensor, i));
}

export function newTensor(
  ctx: g.GgmlContext,
  ne: number[],
  values: number[] = [],
  type = g.GGML_TYPE_F32,
): g.GgmlTensor {
  return write(g.ggml_new_tensor(ctx, type, ne.length, ne), values);
}

export function graphOf(ctx: g.GgmlContext, ...results: g.GgmlTensor[]): g.GgmlGraph {
  const graph = g.ggml_new_graph(ctx);
  for (const result of results) g.ggml_build_forward_expand(graph, result);
  return graph;
}

export function compute(backend: g.GgmlBackend, graph: g.GgmlGraph): void {
  expect(g.ggml_backend_graph_compute(backend, graph)).toBe(g.GGML_STATUS_SUCCESS);
}

export function count(length: number, from = 1): number[] {
  return Array.from({ length }, (_, i) => from + i);
}

export function expectError(action: () => unknown, code: g.ErrorCode, message: RegExp): void {
  expect(action).toThrow(expect.objectContaining({ code, message: expect.stringMatching(message) }));
}

export function typeNamed(name: string): number {
  return Reflect.get(g, `GGML_TYPE_${name}`);
}
