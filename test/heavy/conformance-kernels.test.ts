import * as g from "ggml-ts/compat";
import { describe, expect, test, vi } from "vitest";
import { referenceBackend } from "../../src/backends/reference.js";
import { engines } from "../support/kernels.js";
import { loadReplay, recordedCases } from "../support/recorded-cases.js";

const KERNEL_TYPES = ["f32", "f16", "q8_0", "q4_0"];

describe("the share on kernels", () => {
  // The CPU backends share their rules for what they take, so one stands for both.
  test.each(engines.slice(-1).map((engine) => engine.name))("%s", async (backendName) => {
    const Replay = await loadReplay();
    const compiled = vi.spyOn(referenceBackend, "compile");
    const outcomes = [];
    for (const { name, group, recorded, blob } of recordedCases()) {
      // A backend of its own has no plan cached, so the reference is asked for every step that falls to it.
      const backend = g.ggml_backend_init_by_name(backendName, null);
      const replay = new Replay(g, backend, recorded, blob);
      const types: string[] = replay.tensors.flatMap((tensor?: g.GgmlTensor) =>
        tensor ? [g.ggml_type_name(tensor.type)] : [],
      );
      compiled.mockClear();
      await replay.forward()();
      outcomes.push({
        name,
        onKernels: compiled.mock.calls.length === 0,
        isPlain: !replay.tensors.some((tensor?: g.GgmlTensor) => tensor && g.ggml_is_quantized(tensor.type)),
        isCommonMatmul: group.startsWith("MUL_MAT") && types.every((type) => [...KERNEL_TYPES, "i32"].includes(type)),
      });
      replay.free();
      g.ggml_backend_free(backend);
    }
    const plain = outcomes.filter((outcome) => outcome.isPlain);
    const share = plain.filter((outcome) => outcome.onKernels).length / plain.length;
    const products = outcomes.filter((outcome) => outcome.isCommonMatmul);
    console.log(
      `${backendName}: ${(100 * share).toFixed(1)}% of ${plain.length} plain cases; ${outcomes.filter((outcome) => outcome.onKernels).length} of all ${outcomes.length}`,
    );
    expect(share).toBeGreaterThanOrEqual(0.8);
    expect(products.length).toBeGreaterThan(0);
    expect(products.filter((outcome) => !outcome.onKernels).map((outcome) => outcome.name)).toEqual([]);
  });
});
