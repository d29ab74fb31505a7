// The digit panel's live displays: the loss curve, and a bar for each class's probability.
import { byId, element, numberText } from "../dom.js";
import { CLASSES } from "./data.js";

const MAX_POINTS = 300;

/** Draws the losses so far, out of `steps` in all. In a long run, each point is the mean of several steps. */
export function drawCurve(losses: readonly number[], steps: number): void {
  const stepsPerPoint = Math.ceil(steps / MAX_POINTS);
  const top = Math.ceil(2 * losses.reduce((max, loss) => Math.max(max, loss), 0)) / 2;
  const points: string[] = [];
  for (let step = 0; step < losses.length; step += stepsPerPoint) {
    const group = losses.slice(step, step + stepsPerPoint);
    const mean = group.reduce((sum, loss) => sum + loss) / group.length;
    points.push(`${step / (steps - 1)},${1 - mean / top}`);
  }
  byId("curve").setAttribute("points", points.join(" "));
  byId("curve-top").textContent = losses.length === 0 ? "" : numberText(top, 1);
}

const bars = Array.from({ length: CLASSES }, (_, digit) => {
  const [bar, percentage] = [element("progress"), element("span")];
  bar.value = 0;
  bar.ariaLabel = `The probability of ${digit}`;
  percentage.className = "note";
  byId("chances").append(element("div", String(digit), bar, percentage));
  return { bar, percentage };
});

export function drawProbabilities(probabilities: readonly number[] | undefined): void {
  byId("guess").textContent = probabilities ? String(probabilities.indexOf(Math.max(...probabilities))) : "?";
  for (const [digit, { bar, percentage }] of bars.entries()) {
    bar.value = probabilities?.[digit] ?? 0;
    percentage.textContent = probabilities ? `${numberText(100 * probabilities[digit])}%` : "";
  }
}
