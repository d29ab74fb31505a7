// The unit project plans for a GPU without having one. The webgpu project must get the same page from a real device.
import { openDevice } from "ggml-ts";
import { afterAll, expect, test, vi } from "vitest";
import { Device } from "../../src/api/device.js";
import type { Executable } from "../../src/backends/backend.js";
import { CpuBackend } from "../../src/backends/cpu/backend.js";
import { selectBackend } from "../../src/backends/select.js";
import { WebGpuBackend } from "../../src/backends/webgpu/backend.js";
import type { GpuContext } from "../../src/backends/webgpu/context.js";
import { inlineCodeIn, readPage } from "../docs/pages.js";
import { CREATING, MARKING, opsApartFrom } from "../support/public-ops.js";
import { LEAST } from "../webgpu/support.js";
import { supportPage } from "./op-support.js";

function gpuThatOnlyPlans(): Device {
  const accelerator = new WebGpuBackend({ target: LEAST, dispose() {} } as GpuContext);
  accelerator.allocate = (byteLength) => ({ byteLength, free() {} }) as ReturnType<WebGpuBackend["allocate"]>;
  return new Device({ ...selectBackend("auto"), accelerator }, { fusion: true, memoryReuse: true, nanCheck: false });
}

// The planner has chosen each step's backend before any kernel is generated, which would take most of the time.
if (!process.env.GGML_TS_TEST_GPU) {
  for (const { prototype } of [CpuBackend, WebGpuBackend]) {
    const spy = vi.spyOn(prototype, "compile").mockImplementation(() => ({ dispose() {} }) as Executable);
    afterAll(() => spy.mockRestore());
  }
}

test("docs/ops.md names every op", () => {
  expect(opsApartFrom(MARKING, ["randomState"], inlineCodeIn(readPage("docs/ops.md")))).toEqual([]);
});

test("docs/op-support.md is what the backends say", async ({ skip }) => {
  await using native = await openDevice();
  skip(native.info.backend !== "native", `there is no native backend to ask: ${native.info.fallbackReason}`);
  await using wasm = await openDevice({ backend: "wasm" });
  await using gpu = process.env.GGML_TS_TEST_GPU ? await openDevice({ backend: "webgpu" }) : gpuThatOnlyPlans();
  await using reference = await openDevice({ backend: "reference" });
  const page = await supportPage(opsApartFrom(CREATING, MARKING, ["randomState"]), [native, wasm, gpu], reference);
  await expect(page).toMatchFileSnapshot("../../docs/op-support.md");
});
