// `ggml-ts test-ops`: runs the op cases of testing/ on one or more backends.
import { type BackendName, type Device, GgmlError, openDevice } from "../index.js";
import { describeCase, type OpCase } from "../testing/case.js";
import { selectCases } from "../testing/cases/all.js";
import { MODES, type ModeContext, type ModeName, type Verdict } from "../testing/modes.js";
import { describeDevice } from "./output.js";

export interface TestOpsFlags {
  readonly ops?: string[];
  readonly backend?: BackendName | "auto";
  readonly threads?: number;
  readonly seed: number;
}

export async function testOps(mode: ModeName, flags: TestOpsFlags, signal: AbortSignal): Promise<void> {
  const cases = selectCases(flags.ops, mode);
  await using reference: Device = await openDevice({ backend: "reference" });
  let [passed, failed] = [0, 0];
  for (const backend of await backendsFor(flags)) {
    await using device = await openDevice({ backend, threads: flags.threads });
    console.log(
      device.info.adapter
        ? describeDevice(device.info)
        : `Backend ${device.info.backend}, threads: ${device.info.threads}`,
    );
    for (const opCase of cases) {
      signal.throwIfAborted();
      const verdict = await verdictFor(mode, opCase, { device, reference, seed: flags.seed });
      console.log(`  ${describeCase(opCase)}: ${verdict.text}`);
      if (verdict.passed) passed++;
      else failed++;
      // Set now, since a closed pipe may end the command before the last case.
      if (failed > 0) process.exitCode = 1;
    }
  }
  if (failed > 0 || (mode !== "perf" && mode !== "support")) console.log(`${passed} passed, ${failed} failed`);
}

/** The requested backend. By default, the best one and also wasm. */
async function backendsFor({ backend }: TestOpsFlags): Promise<(BackendName | "auto")[]> {
  if (backend !== undefined) return [backend];
  await using best = await openDevice();
  return [...new Set([best.info.backend, "wasm" as const])];
}

async function verdictFor(mode: ModeName, opCase: OpCase, trial: ModeContext): Promise<Verdict> {
  try {
    return await MODES[mode](opCase, trial);
  } catch (error) {
    if (error instanceof GgmlError) return { passed: false, text: `FAIL: ${error.message}` };
    throw error;
  }
}
