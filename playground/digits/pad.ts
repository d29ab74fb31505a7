// The square to draw in, with a mouse, a finger or a pen.
import { byId } from "../dom.js";
import { BRIGHTEST, PIXELS, SIDE } from "./data.js";
import { imageOf, type Point } from "./ink.js";

const INK = "#181c25";

function contextOf(id: string): CanvasRenderingContext2D {
  const context = byId<HTMLCanvasElement>(id).getContext("2d");
  if (context === null) throw new Error("this browser cannot draw on a canvas");
  return context;
}

function wipe(context: CanvasRenderingContext2D): void {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
}

function paintImage(context: CanvasRenderingContext2D, image: Float32Array): void {
  const size = context.canvas.width / SIDE;
  context.save();
  context.fillStyle = INK;
  for (const [i, value] of image.entries()) {
    context.globalAlpha = value / BRIGHTEST;
    context.fillRect((i % SIDE) * size, Math.floor(i / SIDE) * size, size, size);
  }
  context.restore();
}

export class Pad {
  /** What the network gets, unless the pad is blank. */
  image: Float32Array | undefined;
  readonly #paper = contextOf("pad");
  readonly #preview = contextOf("pixels");
  readonly #onChange: () => void;
  #strokes: Point[][] = [];
  /** The pointer that is drawing. A second finger is ignored. */
  #pointer: number | undefined;

  constructor(onChange: () => void) {
    this.#onChange = onChange;
    const { canvas } = this.#paper;
    canvas.addEventListener("pointerdown", (event) => this.#press(event));
    canvas.addEventListener("pointermove", (event) => this.#extend(event));
    canvas.addEventListener("lostpointercapture", (event) => this.#lift(event));
    this.show(undefined);
  }

  /** Replaces the drawing with a finished image, or with nothing but an invitation. */
  show(pixels: readonly number[] | undefined): void {
    const paper = this.#paper;
    const image = pixels && Float32Array.from(pixels.slice(0, PIXELS));
    [this.#strokes, this.#pointer] = [[], undefined];
    wipe(paper);
    if (image) paintImage(paper, image);
    else {
      Object.assign(paper, { font: "36px system-ui, sans-serif", textAlign: "center", fillStyle: "#565e6e" });
      paper.fillText("Draw a digit here", paper.canvas.width / 2, paper.canvas.height / 2);
    }
    this.#setImage(image);
  }

  #press(event: PointerEvent): void {
    if (this.#pointer !== undefined || event.button !== 0) return;
    if (this.#strokes.length === 0) wipe(this.#paper);
    this.#pointer = event.pointerId;
    this.#paper.canvas.setPointerCapture(event.pointerId);
    this.#strokes.push([]);
    this.#extend(event);
  }

  #extend({ pointerId, offsetX, offsetY }: PointerEvent): void {
    if (pointerId !== this.#pointer) return;
    const paper = this.#paper;
    const { width, clientWidth } = paper.canvas;
    const onPaper = (offset: number): number => Math.min(width, Math.max(0, (offset * width) / clientWidth));
    const point: Point = [onPaper(offsetX), onPaper(offsetY)];
    const stroke = this.#strokes[this.#strokes.length - 1];
    Object.assign(paper, { strokeStyle: INK, lineWidth: 26, lineCap: "round" });
    paper.beginPath();
    paper.moveTo(...(stroke.at(-1) ?? point));
    paper.lineTo(...point);
    paper.stroke();
    stroke.push(point);
  }

  #lift({ pointerId }: PointerEvent): void {
    if (pointerId !== this.#pointer) return;
    this.#pointer = undefined;
    this.#setImage(imageOf(this.#strokes));
  }

  #setImage(image: Float32Array | undefined): void {
    if (image === this.image) return;
    this.image = image;
    wipe(this.#preview);
    if (image) paintImage(this.#preview, image);
    this.#onChange();
  }
}
