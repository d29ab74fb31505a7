// The loss curve, and the bars of the network's answer.
import { byId, element, numberText } from "../dom.js";
import { CLASSES } from "./data.js";

const MOST_POINTS = 300;

/** Draws the losses so far, of a run with so many steps in all. In a long run, each point is the mean of several. */
export function drawCurve(losses: readonly number[], steps: number): void {
  const span = Math.ceil(steps / MOST_POINTS);
  const top = Math.ceil(2 * losses.reduce((most, loss) => Math.max(most, loss), 0)) / 2;
  const points: string[] = [];
  for (let step = 0; step < losses.length; step += span) {
    const group = losses.slice(step, step + span);
    const mean = group.reduce((sum, loss) => sum + loss) / group.length;
    points.push(`${step / (steps - 1)},${1 - mean / top}`);
  }
  byId("curve").setAttribute("points", points.join(" "));
  byId("curve-top").textContent = losses.length === 0 ? "" : numberText(top, 1);
}

const bars = Array.from({ length: CLASSES }, (_, digit) => {
  const [bar, share] = [element("progress"), element("span")];
  bar.value = 0;
  bar.ariaLabel = `The probability of ${digit}`;
  share.className = "note";
  byId("chances").append(element("div", String(digit), bar, share));
  return { bar, share };
});

export function drawChances(chances: readonly number[] | undefined): void {
  byId("guess").textContent = chances ? String(chances.indexOf(Math.max(...chances))) : "?";
  for (const [digit, { bar, share }] of bars.entries()) {
    bar.value = chances?.[digit] ?? 0;
    share.textContent = chances ? `${numberText(100 * chances[digit])}%` : "";
  }
}
