// Training the classifier, and showing it digits.
import type { StepReport } from "ggml-ts/train";
import { byId, counted, numberText } from "../dom.js";
import { showError, wasStopped } from "../errors.js";
import { showSpeed } from "../speeds.js";
import type { Panel, Workbench } from "../workbench.js";
import { drawCurve, drawProbabilities } from "./charts.js";
import { type Classifier, createClassifier } from "./classifier.js";
import { fetchDigits } from "./data.js";
import { Pad } from "./pad.js";
import { otherStyles } from "./styles.js";

const REDRAW_MS = 50;

const button = byId<HTMLButtonElement>("train");
const epochsField = byId<HTMLInputElement>("epochs");
const status = byId("train-status");
const failure = byId("train-error");

export class DigitsPanel implements Panel {
  readonly #pad = new Pad(() => this.#read());
  #workbench: Workbench | undefined;
  #classifier: Classifier | undefined;
  #training: AbortController | undefined;
  #digits: Awaited<ReturnType<typeof fetchDigits>> | undefined;

  constructor() {
    button.addEventListener("click", () => (this.#training ? this.#training.abort() : this.#start()));
    byId("clear").addEventListener("click", () => this.#pad.show(undefined));
    byId("example").addEventListener("click", () => this.#showExample());
  }

  use(workbench: Workbench | undefined): void {
    this.#workbench = workbench;
    this.#classifier = undefined;
    button.disabled = workbench === undefined;
    status.textContent = "Not trained yet on this backend.";
    failure.textContent = "";
    drawCurve([], 0);
    drawProbabilities(undefined);
  }

  async #start(): Promise<void> {
    const workbench = this.#workbench;
    if (workbench === undefined || !epochsField.reportValidity()) return;
    this.#training = new AbortController();
    button.textContent = "Stop";
    failure.textContent = "";
    // A screen reader should hear the outcome, and not every step.
    status.ariaBusy = "true";
    status.textContent = "Compiling kernels…";
    try {
      await workbench.run((signal) => this.#train(workbench, signal), this.#training.signal);
    } catch (error) {
      if (workbench === this.#workbench) status.prepend(wasStopped(error) ? "Stopped. " : "Failed. ");
      showError(failure, "Training failed", error);
    }
    this.#training = undefined;
    button.textContent = "Train";
    status.ariaBusy = "false";
    await this.#read();
  }

  async #train({ device }: Workbench, signal: AbortSignal): Promise<void> {
    const old = this.#classifier;
    const classifier = createClassifier(device);
    this.#classifier = classifier;
    await old?.dispose();
    this.#digits ??= await fetchDigits();
    const { training, heldOut } = this.#digits;
    const epochs = epochsField.valueAsNumber;
    const losses: number[] = [];
    const start = performance.now();
    const secondsSince = (time: number): number => (performance.now() - time) / 1000;
    let drawnAt = 0;
    // The speed leaves out the first step, which is mostly compiling.
    let first: { images: number; time: number } | undefined;

    function onStep({ step, steps, epoch, loss }: StepReport, images: number): void {
      losses.push(loss);
      first ??= { images, time: performance.now() };
      if (signal.aborted || (step < steps && performance.now() - drawnAt < REDRAW_MS)) return;
      drawnAt = performance.now();
      drawCurve(losses, steps);
      showSpeed(device.info, "training", images - first.images, secondsSince(first.time));
      status.textContent = `Epoch ${epoch} of ${epochs}, step ${numberText(step)}: the loss is ${numberText(loss, 3)}.`;
    }

    await classifier.train([...training, ...otherStyles()], { epochs, signal, onStep });
    const time = `Trained in ${numberText(secondsSince(start), 1)} s.`;
    const right = numberText(100 * (await classifier.accuracyOn(heldOut, signal)), 1);
    if (signal.aborted) return;
    status.textContent = `${time} It reads ${right}% of ${counted(heldOut.length, "held-out image")} correctly.`;
  }

  async #showExample(): Promise<void> {
    try {
      this.#digits ??= await fetchDigits();
      const { heldOut } = this.#digits;
      this.#pad.show(heldOut[Math.floor(Math.random() * heldOut.length)]);
    } catch (error) {
      showError(failure, "There is no example", error);
    }
  }

  async #read(): Promise<void> {
    const [classifier, { image }] = [this.#classifier, this.#pad];
    drawProbabilities(undefined);
    if (classifier === undefined || image === undefined) return;
    try {
      const chances = await this.#workbench?.run((signal) => classifier.read(image, signal));
      if (image === this.#pad.image && classifier === this.#classifier) drawProbabilities(chances);
    } catch (error) {
      showError(failure, "The digit cannot be read", error);
    }
  }
}
