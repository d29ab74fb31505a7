import type { Device } from "../index.js";
import type { DeviceFlags } from "./flags.js";

export async function withDevice(
  { backend, threads }: DeviceFlags,
  work: (device: Device) => Promise<void>,
): Promise<void> {
  const { openDevice } = await import("../index.js");
  const device = await openDevice({ backend, threads });
  try {
    await work(device);
  } finally {
    await device.dispose();
  }
}
