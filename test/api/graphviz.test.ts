import { crossEntropy, customGradient, grad, layerNorm, openDevice, type Tensor, tensor, toDot } from "ggml-ts";
import { afterAll, expect, test } from "vitest";

const device = await openDevice();
afterAll(() => device.dispose());

/** The boxes' labels, and the arrows between their first lines. */
function parse(dot: string): { labels: string[]; arrows: string[] } {
  const labels = new Map(
    [...dot.matchAll(/^ +(n\d+) \[label="((?:[^"\\]|\\.)*)"/gm)].map(([, id, text]) => [id, text]),
  );
  const title = (id: string): string | undefined => labels.get(id)?.split("\\n")[0];
  const arrows = [...dot.matchAll(/(n\d+) -> (n\d+)/g)].map(([, from, to]) => `${title(from)} > ${title(to)}`);
  return { labels: [...labels.values()], arrows };
}

test("each call is one box, however many primitives it takes", () => {
  const x = device.variable({ shape: [2, 3], dtype: "f16" }, { name: "x" });
  const { labels, arrows } = parse(toDot({ y: layerNorm(x).gelu().gelu().sum(-1).named("total") }));
  expect(labels).toEqual([
    'variable \\"x\\"\\nf16 [2, 3]',
    "layerNorm\\nf16 [2, 3]",
    "gelu\\nf16 [2, 3]",
    "gelu\\nf16 [2, 3]",
    "sum\\nf16 [2]",
    'named \\"total\\"\\ny: f16 [2]',
  ]);
  expect(arrows.slice(1, -1)).toEqual(["layerNorm > gelu", "gelu > gelu", "gelu > sum"]);
});

test("each call's gradient is one box, in a frame of their own", () => {
  const w = device.variable({ shape: [4, 3] });
  const loss = crossEntropy(
    tensor([[1, 2, 3]])
      .linear(w)
      .silu()
      .silu(),
    tensor(Int32Array.of(1)),
  );
  expect(toDot(loss)).not.toContain("subgraph");
  const dot = toDot({ loss, gradients: grad(loss, { w }) });
  const { labels } = parse(dot.slice(dot.indexOf("subgraph")));
  expect(labels.map((label) => label.split("\\n")[0])).toEqual([
    "grad",
    "gradient of crossEntropy",
    "gradient of silu",
    "gradient of silu",
    "gradient of linear",
  ]);
  expect(labels.at(-1)).toContain("gradients.w: f32 [4, 3]");
  expect(dot).toContain("[style=dashed");
});

test("a function with its own gradient is one box, and so is its rule", () => {
  const rounded = customGradient(
    function straightThrough(x: Tensor) {
      return x.mul(4).round().div(4);
    },
    (g) => [g.mul(2).div(2)],
  );
  const x = tensor([1, 2]);
  const y = rounded(x).sum();
  expect(parse(toDot([y, grad(y, x)])).arrows).toEqual([
    "tensor > straightThrough",
    "straightThrough > sum",
    "grad > gradient of sum",
    "gradient of sum > gradient of straightThrough",
  ]);
});

test("names are escaped", () => {
  const { labels } = parse(toDot(tensor(1).named('a"];\\N&lt;\n\0é')));
  expect(labels[1]).toBe(String.raw`named \"a\"];\\N&amp;lt;\\n\\u0000é\"\nf32 []`);
});

test("a long chain does not overflow the stack", () => {
  let x = tensor([0]);
  for (let i = 0; i < 20_000; i++) x = x.neg();
  expect(parse(toDot(x)).arrows).toHaveLength(20_000);
});

test("refuses what is not a tensor", () => {
  expect(() => toDot({ loss: 3 })).toThrow('toDot: "loss" must be a Tensor');
});
