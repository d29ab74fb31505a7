import { type Device, type DeviceOptions, GgmlError, openDevice } from "ggml-ts";
import { afterAll, describe } from "vitest";

const CPU_SETUPS: readonly DeviceOptions[] = [
  { backend: "reference", threads: 1 },
  { backend: "wasm", threads: 1 },
  { backend: "wasm", threads: 3 },
  { backend: "native", threads: 1 },
  { backend: "native", threads: 3 },
];

/** The project "webgpu" in vitest.config.ts runs some of the same files. */
const SETUPS: readonly DeviceOptions[] = process.env.GGML_TS_TEST_GPU
  ? [{ backend: "webgpu", threads: 1 }]
  : CPU_SETUPS;

/** Declares the same tests for each backend and thread count. Await it at a test file's top level. */
export async function describeEachDevice(
  declare: (device: Device) => void,
  isWanted: (setup: DeviceOptions) => boolean = () => true,
): Promise<void> {
  for (const options of SETUPS.filter(isWanted)) {
    const title = `${options.backend} x ${options.threads}`;
    try {
      const device = await openDevice(options);
      describe(title, () => {
        afterAll(() => device.dispose());
        declare(device);
      });
    } catch (error) {
      if (!(error instanceof GgmlError && error.code === "UNSUPPORTED") || options.backend === "webgpu") throw error;
      describe.skip(`${title}: ${error.message}`, () => {});
    }
  }
}
