import { now } from "./event-loop.js";

const BAR_WIDTH = 24;
const REDRAW_MILLISECONDS = 80;
const CLEAR_LINE = "\r\x1b[K";

export interface Screen {
  readonly isTTY: boolean;
  readonly columns: number;
  write(text: string): unknown;
}

/** A bar and some text, drawn over and over on one line. It draws only on a terminal. */
export class ProgressLine {
  readonly #screen: Screen;
  #task: string | undefined;
  #drawnAt = 0;

  constructor(screen: Screen = process.stderr) {
    this.#screen = screen;
  }

  /** `share` runs from 0 to 1. A task's start and end are always drawn, and what lies between now and then. */
  draw(task: string, share: number, text: () => string): void {
    if (!this.#screen.isTTY) return;
    if (task === this.#task && share < 1 && now() - this.#drawnAt < REDRAW_MILLISECONDS) return;
    this.#task = task;
    this.#drawnAt = now();
    const bar = "#".repeat(Math.floor(share * BAR_WIDTH)).padEnd(BAR_WIDTH, "-");
    const line = `[${bar}] ${`${Math.floor(share * 100)}`.padStart(3)}% ${text()}`;
    // A line that wraps cannot be drawn over.
    this.#screen.write(CLEAR_LINE + line.slice(0, (this.#screen.columns || 80) - 1));
  }

  clear(): void {
    if (this.#task !== undefined) this.#screen.write(CLEAR_LINE);
    this.#task = undefined;
  }
}
