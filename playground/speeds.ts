// The table of each backend's latest speeds.
import type { DeviceInfo } from "ggml-ts";
import { byId, element, numberText } from "./dom.js";

const MEASURES = ["training", "prompt", "reply"] as const;
const rows = new Map<string, HTMLTableRowElement>();

function titleOf({ adapter }: DeviceInfo): string {
  if (adapter === undefined) return "WebAssembly";
  return adapter.isSoftware ? "WebGPU in software, not a GPU" : "WebGPU";
}

/** Gives the backend's row, which is made only once. */
export function addSpeedRow(info: DeviceInfo): HTMLTableRowElement {
  const title = titleOf(info);
  const known = rows.get(title);
  if (known) return known;
  const row = element("tr", element("th", title), ...MEASURES.map(() => element("td", "–")));
  row.cells[0].scope = "row";
  rows.set(title, row);
  return byId("speeds").appendChild(row);
}

export function rateText(count: number, seconds: number): string {
  return numberText(count / seconds, count / seconds < 100 ? 1 : 0);
}

export function showSpeed(info: DeviceInfo, measure: (typeof MEASURES)[number], count: number, seconds: number): void {
  if (count === 0 || seconds === 0) return;
  addSpeedRow(info).cells[1 + MEASURES.indexOf(measure)].textContent = rateText(count, seconds);
}
