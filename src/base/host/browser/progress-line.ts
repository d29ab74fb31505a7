import type * as node from "../progress-line.js";
import type { PublicPart } from "./forms.js";

/** A page has no terminal to draw on. */
export class ProgressLine implements PublicPart<node.ProgressLine> {
  draw(): void {}
  clear(): void {}
}
