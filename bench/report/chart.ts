// The benchmark report's chart: each speed ratio as a bar from 1x. The scale is logarithmic, so that a loss is as long
// as the equivalent win.
import { element, linearScale, svgDocument, text } from "../../dist/cli/plot.js";
import { formatRatio, type Line, type Spread } from "../comparison.js";

const [WIDTH, ROW, TOP, BOTTOM] = [900, 17, 58, 26];
const [PLOT_LEFT, PLOT_RIGHT] = [430, 830];

const LIGHT = {
  paper: "#fff",
  ink: "#1f2328",
  faint: "#59636e",
  grid: "#d8dee4",
  win: "#54aeff",
  loss: "#fa4549",
};
const DARK = {
  paper: "#0d1117",
  ink: "#e6edf3",
  faint: "#9198a1",
  grid: "#30363d",
  win: "#1f6feb",
  loss: "#da3633",
};

function colours({ ink, grid, ...fills }: typeof LIGHT): string {
  const rules = Object.entries(fills).map(([style, colour]) => `.${style} { fill: ${colour} }`);
  return [`text { fill: ${ink} } path { stroke: ${ink} } .grid { stroke: ${grid} }`, ...rules].join(" ");
}

/** The chart paints its own background, since a page's theme may differ from the system's. */
const STYLE = `
text { font-size: 11px; font-family: system-ui, sans-serif } .end { text-anchor: end } .middle { text-anchor: middle }
${colours(LIGHT)}
@media (prefers-color-scheme: dark) { ${colours(DARK)} }
`;

const LEGEND = { win: "faster", loss: "slower" };

/** Vertically centred on `y`. */
const label = (x: number, y: number, content: string, style?: string): string =>
  text(x, y + 4, content, { class: style });

const bar = (from: number, to: number, y: number, style: string): string =>
  element("rect", { x: Math.min(from, to), y: y - 5, width: Math.abs(to - from) || 1, height: 10, class: style });
const whisker = (from: number, to: number, y: number): string => element("path", { d: `M${from} ${y}H${to}` });

function legend(y: number): string[] {
  return [
    ...Object.entries(LEGEND).flatMap(([style, meaning], i) => {
      const x = [12, 92][i];
      return [bar(x, x + 14, y, style), label(x + 20, y, meaning)];
    }),
    whisker(180, 196, y),
    label(202, y, "interquartile range"),
  ];
}

export function chart(lines: readonly Line[]): string {
  const rows = lines.filter((line): line is Line & { ratio: Spread } => line.ratio !== undefined);
  const powers = rows.flatMap(({ ratio }) => ratio).map(Math.log2);
  const [minPower, maxPower] = [Math.floor(Math.min(-1, ...powers)), Math.ceil(Math.max(1, ...powers))];
  const scale = linearScale([minPower, maxPower], [PLOT_LEFT, PLOT_RIGHT]);
  const xOf = (ratio: number): number => scale(Math.log2(ratio));
  const bottom = TOP + rows.length * ROW;
  const grid = Array.from({ length: maxPower - minPower + 1 }, (_, i) => 2 ** (minPower + i)).flatMap((ratio) => [
    element("path", { d: `M${xOf(ratio)} ${TOP}V${bottom}`, class: "grid" }),
    ...[TOP - 10, bottom + 10].map((y) => label(xOf(ratio), y, `${ratio}x`, "faint middle")),
  ]);
  const marks = rows.flatMap((line, i) => {
    const [low, middle, high] = line.ratio;
    const y = TOP + i * ROW + Math.floor(ROW / 2);
    const style = middle < 1 ? "loss" : "win";
    return [
      label(12, y, line.work),
      label(PLOT_LEFT - 10, y, line.rivals?.[0].name ?? "", "faint end"),
      bar(xOf(1), xOf(middle), y, style),
      whisker(xOf(low), xOf(high), y),
      label(WIDTH - 12, y, `${formatRatio(middle)}x`, "end"),
    ];
  });
  const height = bottom + BOTTOM;
  return svgDocument("The speed of ggml-ts, as a multiple of each peer's", { width: WIDTH, height }, [
    element("style", {}, STYLE),
    element("rect", { width: WIDTH, height, class: "paper" }),
    ...legend(18),
    ...grid,
    ...marks,
  ]);
}
