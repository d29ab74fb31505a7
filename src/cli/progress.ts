const BAR_WIDTH = 24;
const REDRAW_MILLISECONDS = 80;
const CLEAR_LINE = "\r\x1b[K";

type Screen = Pick<NodeJS.WriteStream, "isTTY" | "columns"> & { write(text: string): unknown };

/** One line that shows how many bytes are done. It draws only on a terminal. */
export class ProgressBar {
  readonly #screen: Screen;
  #label: string | undefined;
  #drawnAt = 0;

  constructor(screen: Screen = process.stderr) {
    this.#screen = screen;
  }

  show(label: string, loaded: number, total: number): void {
    if (!this.#screen.isTTY) return;
    const now = performance.now();
    if (label === this.#label && loaded < total && now - this.#drawnAt < REDRAW_MILLISECONDS) return;
    this.#label = label;
    this.#drawnAt = now;
    const share = total > 0 ? Math.min(1, loaded / total) : 1;
    const bar = "#".repeat(Math.floor(share * BAR_WIDTH)).padEnd(BAR_WIDTH, "-");
    const line = `[${bar}] ${`${Math.floor(share * 100)}`.padStart(3)}% of ${(total / 1e6).toFixed(1)} MB  ${label}`;
    // A line that wraps cannot be drawn over.
    this.#screen.write(CLEAR_LINE + line.slice(0, (this.#screen.columns || 80) - 1));
  }

  clear(): void {
    if (this.#label !== undefined) this.#screen.write(CLEAR_LINE);
    this.#label = undefined;
  }
}
