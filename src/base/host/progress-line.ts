import { now } from "./event-loop.js";
import { type Screen, standardErrorScreen } from "./system.js";

const BAR_WIDTH = 24;
const REDRAW_MILLISECONDS = 80;
const CLEAR_LINE = "\r\x1b[K";

/** A progress bar such as `[####----]`, for a fraction from 0 to 1. */
export function formatBar(fraction: number, width: number): string {
  return `[${"#".repeat(Math.floor(fraction * width)).padEnd(width, "-")}]`;
}

/** A progress bar and its caption, redrawn in place. It draws only on a terminal. */
export class ProgressLine {
  readonly #screen: Screen;
  #task: string | undefined;
  #drawnAt = 0;

  constructor(screen: Screen = standardErrorScreen()) {
    this.#screen = screen;
  }

  /** `fraction` runs from 0 to 1. Redraws are throttled, but a task's start and end are always drawn. */
  draw(task: string, fraction: number, text: () => string): void {
    if (!this.#screen.isTTY) return;
    if (task === this.#task && fraction < 1 && now() - this.#drawnAt < REDRAW_MILLISECONDS) return;
    this.#task = task;
    this.#drawnAt = now();
    const line = `${formatBar(fraction, BAR_WIDTH)} ${`${Math.floor(fraction * 100)}`.padStart(3)}% ${text()}`;
    // A line that wraps cannot be drawn over.
    this.#screen.write(CLEAR_LINE + line.slice(0, (this.#screen.columns || 80) - 1));
  }

  clear(): void {
    if (this.#task !== undefined) this.#screen.write(CLEAR_LINE);
    this.#task = undefined;
  }
}
