// SVG plots: the learning curves of `ggml-ts train --plot`, and the primitives that the benchmark chart shares.
import type { EpochReport } from "../train/index.js";

type Attributes = Readonly<Record<string, string | number | undefined>>;
type Interval = readonly [start: number, end: number];

const PANEL = { width: 440, height: 340 };
const AREA = { left: 64, right: 420, top: 68, bottom: 292 };
const SERIES = [
  { name: "training", colour: "#0072b2" },
  { name: "validation", colour: "#d55e00" },
] as const;
const MAX_TICK_INTERVALS = 6;
const MAX_MARKERS = 40;

/** Two panels side by side: loss and accuracy, by epoch. */
export function learningCurves(history: readonly EpochReport[]): string {
  const [width, height] = [2 * PANEL.width, PANEL.height];
  const legend = SERIES.flatMap(({ name, colour }, i) => {
    const left = PANEL.width - 90 + 110 * i;
    return [element("path", { d: `M${left} 20h22`, stroke: colour, "stroke-width": 3 }), text(left + 28, 24, name)];
  });
  return svgDocument("Learning curves", { width, height, "font-family": "sans-serif", "font-size": 13, fill: "#222" }, [
    element("rect", { width, height, fill: "#fff" }),
    ...legend,
    ...panel(history, "loss", "Loss", 1),
    element("g", { transform: `translate(${PANEL.width})` }, panel(history, "accuracy", "Accuracy (%)", 100)),
  ]);
}

function panel(history: readonly EpochReport[], metric: string, title: string, factor: number): string[] {
  const curves = SERIES.map(({ name, colour }) => ({
    colour,
    points: history
      .map((report) => ({ epoch: report.epoch, value: factor * (report[name]?.[metric]?.mean ?? Number.NaN) }))
      .filter(({ value }) => Number.isFinite(value)),
  }));
  const values = curves.flatMap(({ points }) => points.map(({ value }) => value));
  const yTicks = values.length > 0 ? ticks(Math.min(...values), Math.max(...values), 1e-4 * factor) : [0, 1];
  const lastEpoch = history.at(-1)?.epoch ?? 1;
  const xTicks = ticks(1, lastEpoch, 1).filter((epoch) => epoch >= 1 && epoch <= lastEpoch);
  const x = linearScale([0.5, lastEpoch + 0.5], [AREA.left, AREA.right], 1);
  const y = linearScale([yTicks[0], yTicks[yTicks.length - 1]], [AREA.bottom, AREA.top], 1);
  const [middle, centred] = [(AREA.left + AREA.right) / 2, { "text-anchor": "middle" }];
  return [
    text(middle, AREA.top - 14, title, { ...centred, "font-weight": "bold" }),
    ...yTicks.flatMap((tick) => [
      element("path", { d: `M${AREA.left} ${y(tick)}H${AREA.right}`, stroke: "#ddd" }),
      text(AREA.left - 8, y(tick) + 4, tick, { "text-anchor": "end" }),
    ]),
    ...xTicks.map((epoch) => text(x(epoch), AREA.bottom + 18, epoch, centred)),
    text(middle, AREA.bottom + 36, "epoch", centred),
    ...curves.flatMap(({ colour, points }) => {
      const pixels = points.map(({ epoch, value }) => [x(epoch), y(value)]);
      const markers = pixels.length <= MAX_MARKERS ? pixels : [];
      return [
        element("polyline", { points: pixels.join(" "), fill: "none", stroke: colour, "stroke-width": 2 }),
        ...markers.map(([cx, cy]) => element("circle", { cx, cy, r: 3, fill: colour })),
      ];
    }),
  ];
}

/** Axis ticks that enclose a range. The step is 1, 2 or 5 times a power of ten, and at least `minStep`. */
function ticks(low: number, high: number, minStep: number): number[] {
  const rough = Math.max((high - low) / MAX_TICK_INTERVALS, minStep);
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const step = magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= rough) ?? 10);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length: count }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

/** Maps data values to pixels, rounded to `decimals` places. */
export function linearScale([low, high]: Interval, [start, end]: Interval, decimals = 0): (value: number) => number {
  const rounding = 10 ** decimals;
  return (value) => Math.round(rounding * (start + ((value - low) / (high - low)) * (end - start))) / rounding;
}

export function svgDocument(
  title: string,
  { width, height, ...others }: Attributes,
  children: readonly string[],
): string {
  const root = { xmlns: "http://www.w3.org/2000/svg", width, height, viewBox: `0 0 ${width} ${height}`, ...others };
  return `${element("svg", root, [element("title", {}, title), ...children])}\n`;
}

export function text(x: number, y: number, content: string | number, attributes: Attributes = {}): string {
  return element("text", { x, y, ...attributes }, String(content));
}

/** Attribute values and string content are escaped, so they never become markup. An array holds child elements. */
export function element(name: string, attributes: Attributes, content?: string | readonly string[]): string {
  const pairs = Object.entries(attributes).filter(([, value]) => value !== undefined);
  const tag = name + pairs.map(([key, value]) => ` ${key}="${escapeXml(String(value))}"`).join("");
  if (content === undefined) return `<${tag}/>`;
  return `<${tag}>${typeof content === "string" ? escapeXml(content) : `\n${content.join("\n")}\n`}</${name}>`;
}

function escapeXml(raw: string): string {
  return raw.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll('"', "&quot;");
}
