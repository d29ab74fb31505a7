// Choosing the backend.
import type { BackendName, DeviceInfo } from "ggml-ts";
import { byId, counted } from "./dom.js";
import { showError } from "./errors.js";
import { addSpeedRow } from "./speeds.js";
import { type Panel, Workbench } from "./workbench.js";

const choices = byId("backends");
const status = byId("backend-status");
const warning = byId("backend-warning");
const failure = byId("backend-error");

function describe({ threads, adapter, fallbackReason }: DeviceInfo): void {
  status.textContent = adapter
    ? `Running on WebGPU, on ${adapter.name}.`
    : `Running on WebAssembly, with ${counted(threads, "thread")}.`;
  if (adapter?.isSoftware) {
    warning.textContent =
      "This adapter is software on the CPU, not a GPU. It can take a minute to compile, and its speed says nothing about a GPU's.";
  } else if (fallbackReason !== undefined) warning.textContent = `Not at full speed: ${fallbackReason}.`;
}

/** Opens the chosen backend for the panels, now and at each change. */
export function startBackends(panels: readonly Panel[]): void {
  let current: Workbench | undefined;

  async function openChosen(): Promise<void> {
    const backend = choices.querySelector<HTMLInputElement>(":checked")?.value as BackendName;
    if (backend === current?.device.info.backend) return;
    const old = current;
    current = undefined;
    status.textContent = "Starting…";
    warning.textContent = failure.textContent = "";
    for (const panel of panels) panel.use(undefined);
    // A device that was lost may fail to close, which must not keep the next from opening.
    await old?.close().catch((error) => showError(failure, "The last backend did not close", error));
    try {
      current = await Workbench.open(backend);
    } catch (error) {
      status.textContent = "No backend is running.";
      showError(failure, "This backend cannot start", error);
      return;
    }
    describe(current.device.info);
    addSpeedRow(current.device.info);
    for (const panel of panels) panel.use(current);
  }

  // One change at a time, so that two devices are never open.
  let changing = openChosen();
  choices.addEventListener("change", () => {
    changing = changing.then(openChosen);
  });
}
