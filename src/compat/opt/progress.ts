import { formatBar } from "../../base/host/progress-line.js";
import { writeToStandardError } from "../../base/host/system.js";
import { ggml_time_us } from "../ggml/system.js";
import type { GgmlOptDataset } from "./datasets.js";
import { checkResult, type Estimate, type GgmlOptResult } from "./results.js";
import type { GgmlOptContext } from "./trainer.js";

const BAR_WIDTH = 16;
/** A write can take longer than a small batch. */
const MOST_DRAWS = 500;

/** As h:mm:ss. */
export function formatDuration(microseconds: number): string {
  const seconds = Math.floor(microseconds / 1e6);
  const parts = [Math.floor(seconds / 60), seconds].map((count) => `${count % 60}`.padStart(2, "0"));
  return [Math.floor(seconds / 3600), ...parts].join(":");
}

function formatEstimate({ value, uncertainty }: Estimate, scale: number, digits: number): string {
  return [value, ...(Number.isNaN(uncertainty) ? [] : [uncertainty])].map((x) => (x * scale).toFixed(digits)).join("±");
}

/** A callback for `ggml_opt_epoch` that redraws one line on standard error. */
export function ggml_opt_epoch_callback_progress_bar(
  train: boolean,
  _opt_ctx: GgmlOptContext,
  _dataset: GgmlOptDataset,
  result: GgmlOptResult | null,
  ibatch: number,
  ibatch_max: number,
  t_start_us: number,
): void {
  const isLast = ibatch >= ibatch_max;
  if (!isLast && (ibatch - 1) % Math.ceil(ibatch_max / MOST_DRAWS) !== 0) return;
  const fraction = isLast ? 1 : ibatch / ibatch_max;
  const fields = [`${train ? "train" : "val  "} ${formatBar(fraction, BAR_WIDTH)} ${ibatch}/${ibatch_max}`];
  if (result) {
    const { loss, accuracy } = checkResult("ggml_opt_epoch_callback_progress_bar", result);
    fields.push(`loss ${formatEstimate(loss, 1, 5)}`);
    if (!Number.isNaN(accuracy.value)) fields.push(`accuracy ${formatEstimate(accuracy, 100, 2)}%`);
  }
  const elapsed = ggml_time_us() - t_start_us;
  fields.push(isLast ? `took ${formatDuration(elapsed)}` : `${formatDuration(elapsed / fraction - elapsed)} left`);
  // The spaces cover the end of a longer line before it.
  writeToStandardError(`\r${fields.join("  ")}  ${isLast ? "\n" : ""}`);
}
