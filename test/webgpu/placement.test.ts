import * as g from "ggml-ts/compat";
import { expect, test, vi } from "vitest";
import { Executor } from "../../src/backends/executor.js";
import { loadReplay, recordedCases } from "../support/recorded-cases.js";

test.each(["forward", "gradient"])("most %s cases", async (kind) => {
  const Replay = await loadReplay();
  const plans = [];
  // Only the plans matter here, so nothing is run and no shader is compiled.
  vi.spyOn(Executor.prototype, "run").mockImplementation(async function (keyed, bindings) {
    plans.push(this.plan(keyed, bindings));
    return [];
  });
  const backend = await g.ggml_backend_init_by_name("webgpu", null);
  const leaving: Record<string, number> = {};
  let total = 0;
  for (const { group, recorded, blob } of recordedCases()) {
    if (kind === "gradient" && !recorded.slopes) continue;
    const params = kind === "gradient" ? recorded.slopes.map(([call]) => call) : [];
    const replay = new Replay(g, backend, recorded, blob, { params });
    await (kind === "gradient" ? replay.gradients(params) : replay.forward()());
    expect(plans).not.toEqual([]);
    const steps = plans.splice(0).flatMap((plan) => plan.steps);
    if (steps.some((step) => step.backend.name !== "webgpu")) leaving[group] = (leaving[group] ?? 0) + 1;
    total++;
    replay.free();
  }
  await g.ggml_backend_free(backend);
  const staying = total - Object.values(leaving).reduce((sum, count) => sum + count, 0);
  console.log(`${kind}: ${staying} of ${total} cases wholly on the GPU; the others:`, JSON.stringify(leaving));
  expect(staying / total).toBeGreaterThanOrEqual(0.8);
});
