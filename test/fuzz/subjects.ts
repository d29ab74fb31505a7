// The devices that a case runs on.
import { type Device, openDevice } from "ggml-ts";
import { jobVersion } from "../../src/backends/cpu/threads/control-block.js";
import { control } from "../../src/backends/cpu/threads/thread-pool.js";
import { Dice } from "../support/dice.js";
import { deviceOn, GuardedBackend } from "../support/guarded-backend.js";
import { engines } from "../support/kernels.js";
import { LEAST, openGpu } from "../webgpu/devices.js";
import type { Tally } from "./tally.js";

export const SUBJECTS = {
  reference: ["reference"],
  wasm: ["wasm", "guarded wasm"],
  native: ["native", "guarded native"],
  webgpu: ["webgpu"],
} as const;
export type BackendName = keyof typeof SUBJECTS;
export type SubjectName = (typeof SUBJECTS)[BackendName][number];

export interface Subject {
  readonly device: Device;
  /** What its results are counted under. */
  readonly title: string;
  readonly settings: string;
  /** Says which variables stay on the CPU. */
  isOnCpu(seed: number): boolean;
  close(tally: Tally): Promise<void>;
}

/** Opening one is slow, and it keeps its shaders. */
const gpus: Promise<Device>[] = [];

async function gpuSubject(seed: number): Promise<Subject> {
  const isLeast = seed % 2;
  gpus[isLeast] ??= openGpu(isLeast ? LEAST : undefined).then(({ device }) => device);
  return {
    device: await gpus[isLeast],
    title: "webgpu",
    settings: isLeast ? "as the least GPU" : "as it is",
    isOnCpu: (leafSeed) => leafSeed % 5 === 0,
    close: async () => {},
  };
}

export async function openSubject(name: SubjectName, seed: number): Promise<Subject> {
  if (name === "webgpu") return gpuSubject(seed);
  const isGuarded = name.startsWith("guarded");
  const dice = new Dice(2 * seed + Number(isGuarded));
  const threads = dice.pick(isGuarded ? [1, 2, 3, 7, 16] : [1, 2, 2, 3, 5]);
  const debug = { fusion: !dice.oneIn(8), memoryReuse: !dice.oneIn(8) };
  const engine = engines.find((each) => name.endsWith(each.name));
  const guarded = isGuarded && engine ? new GuardedBackend(engine, threads) : undefined;
  const backend = name.replace("guarded ", "") as BackendName;
  const device = guarded ? deviceOn(guarded, debug) : await openDevice({ backend, threads, debug });
  const version = jobVersion(control);
  return {
    device,
    title: engine?.target.name === "wasm-relaxed" ? `${name}, relaxed` : name,
    settings: `${threads} threads, fusion ${debug.fusion}, memoryReuse ${debug.memoryReuse}`,
    isOnCpu: () => false,
    close(tally) {
      tally.steps += guarded?.counts.steps ?? 0;
      tally.splitSteps += guarded?.counts.splitSteps ?? 0;
      tally.epilogues += guarded?.counts.epilogues ?? 0;
      if (!guarded && jobVersion(control) !== version) tally.sharedCases++;
      return device.dispose();
    },
  };
}
