// Learning curves as an SVG: a panel for the loss and one for the accuracy.
import type { EpochReport } from "../train/index.js";

const PANEL = { width: 440, height: 340 };
const AREA = { left: 64, right: 420, top: 68, bottom: 292 };
const SERIES = [
  { name: "training", colour: "#0072b2" },
  { name: "validation", colour: "#d55e00" },
] as const;
const MOST_INTERVALS = 6;
const MOST_MARKERS = 40;

/** Round numbers that enclose a range, at least `finest` apart. */
function ticks(low: number, high: number, finest: number): number[] {
  const rough = Math.max((high - low) / MOST_INTERVALS, finest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length: count }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

function scale(low: number, high: number, start: number, end: number): (value: number) => number {
  return (value) => Math.round(10 * (start + ((value - low) / (high - low)) * (end - start))) / 10;
}

function text(x: number, y: number, anchor: string, content: string | number, style = ""): string {
  return `<text x="${x}" y="${y}" text-anchor="${anchor}"${style}>${content}</text>`;
}

function panel(history: readonly EpochReport[], metric: string, title: string, factor: number): string[] {
  const curves = SERIES.map(({ name, colour }) => ({
    colour,
    points: history
      .map((report) => ({ epoch: report.epoch, value: factor * (report[name]?.[metric]?.mean ?? Number.NaN) }))
      .filter(({ value }) => Number.isFinite(value)),
  }));
  const values = curves.flatMap(({ points }) => points.map(({ value }) => value));
  const levels = values.length > 0 ? ticks(Math.min(...values), Math.max(...values), 1e-4 * factor) : [0, 1];
  const lastEpoch = history.at(-1)?.epoch ?? 1;
  const x = scale(0.5, lastEpoch + 0.5, AREA.left, AREA.right);
  const y = scale(levels[0], levels[levels.length - 1], AREA.bottom, AREA.top);
  const middle = (AREA.left + AREA.right) / 2;
  return [
    text(middle, AREA.top - 14, "middle", title, ' font-weight="bold"'),
    ...levels.flatMap((level) => [
      `<path d="M${AREA.left} ${y(level)}H${AREA.right}" stroke="#ddd"/>`,
      text(AREA.left - 8, y(level) + 4, "end", level),
    ]),
    ...ticks(1, lastEpoch, 1)
      .filter((epoch) => epoch >= 1 && epoch <= lastEpoch)
      .map((epoch) => text(x(epoch), AREA.bottom + 18, "middle", epoch)),
    text(middle, AREA.bottom + 36, "middle", "epoch"),
    ...curves.flatMap(({ colour, points }) => {
      const places = points.map(({ epoch, value }) => [x(epoch), y(value)]);
      const marked = places.length <= MOST_MARKERS ? places : [];
      return [
        `<polyline points="${places.join(" ")}" fill="none" stroke="${colour}" stroke-width="2"/>`,
        ...marked.map(([cx, cy]) => `<circle cx="${cx}" cy="${cy}" r="3" fill="${colour}"/>`),
      ];
    }),
  ];
}

export function learningCurves(history: readonly EpochReport[]): string {
  const [width, height] = [2 * PANEL.width, PANEL.height];
  const legend = SERIES.flatMap(({ name, colour }, i) => {
    const left = PANEL.width - 90 + 110 * i;
    return [`<path d="M${left} 20h22" stroke="${colour}" stroke-width="3"/>`, text(left + 28, 24, "start", name)];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13" fill="#222">`,
    "<title>Learning curves</title>",
    `<rect width="${width}" height="${height}" fill="#fff"/>`,
    ...legend,
    ...panel(history, "loss", "Loss", 1),
    `<g transform="translate(${PANEL.width})">`,
    ...panel(history, "accuracy", "Accuracy (%)", 100),
    "</g>",
    "</svg>\n",
  ].join("\n");
}
