import { readFileSync } from "node:fs";
import { arange, attention, crossEntropy, grad, type HostValues, maxPool2d, type Tensor, type Variable } from "ggml-ts";
import { adamW, type Layer, type Layers, layers } from "ggml-ts/train";
import { expect, test } from "vitest";
import { mapTree } from "../../src/base/values.js";
import { describeEachDevice } from "../support/each-device.js";

interface Run {
  parameters: Record<string, HostValues>;
  batches: { x: HostValues; labels: HostValues }[];
  losses: number[];
}

/** From test/oracles/networks.py, which has the same two networks. */
const pytorch: Record<"cnn" | "transformer", Run> = JSON.parse(
  readFileSync(new URL("../fixtures/networks.json", import.meta.url), "utf8"),
);

function cnn(nn: Layers): Layer {
  return nn.sequential([
    nn.conv2d(2, 4, 3, { padding: 1 }),
    (x) => x.relu(),
    (x) => maxPool2d(x, 2),
    nn.conv2d(4, 6, [3, 2], { stride: [1, 2], groups: 2 }),
    (x) => x.relu(),
    (x) => x.flatten(2),
    nn.conv1d(6, 5, 2, { dilation: 2, bias: false }),
    (x) => x.flatten(1),
    nn.linear(20, 3),
  ]);
}

const [VOCABULARY, POSITIONS, WIDTH, HEADS] = [11, 7, 16, 2];

const parametersOf = (parts: Record<string, Layer>) =>
  Object.fromEntries(Object.entries(parts).map(([name, { parameters }]) => [name, parameters]));

function block(nn: Layers): Layer {
  const [before, between] = [nn.layerNorm(WIDTH), nn.layerNorm(WIDTH)];
  const [qkv, out] = [nn.linear(WIDTH, 3 * WIDTH, { bias: false }), nn.linear(WIDTH, WIDTH)];
  const mlp = nn.sequential([nn.linear(WIDTH, 2 * WIDTH), (x) => x.gelu(), nn.linear(2 * WIDTH, WIDTH)]);
  return {
    parameters: parametersOf({ before, between, qkv, out, mlp }),
    forward(x) {
      const heads = qkv.forward(before.forward(x)).reshape([-1, POSITIONS, 3, HEADS, WIDTH / HEADS]);
      const [q, k, v] = [0, 1, 2].map((i) => heads.select(2, i).transpose(1, 2));
      const mixed = x.add(out.forward(attention(q, k, v, { causal: true }).transpose(1, 2).flatten(2)));
      return mixed.add(mlp.forward(between.forward(mixed)));
    },
  };
}

function transformer(nn: Layers): Layer {
  const positions = nn.embedding(POSITIONS, WIDTH);
  return nn.sequential({
    tokens: nn.embedding(VOCABULARY, WIDTH),
    positions: { parameters: positions.parameters, forward: (x) => x.add(positions.forward(arange(POSITIONS))) },
    blocks: nn.sequential([block(nn), block(nn)]),
    norm: nn.rmsNorm(WIDTH),
    head: nn.linear(WIDTH, VOCABULARY),
  });
}

await describeEachDevice((device) => {
  test.each([
    ["cnn", cnn, "f32"],
    ["transformer", transformer, "i32"],
  ] as const)("20 AdamW steps follow PyTorch: %s", async (name, make, dtype) => {
    const { parameters: start, batches, losses } = pytorch[name];
    const { parameters, forward } = make(layers(device));
    const variables = new Map<string, Variable>();
    mapTree(parameters, (leaf, path) =>
      variables.set(path.replace(/\[(\d+)\]/g, ".$1").replace(/^\./, ""), leaf as Variable),
    );
    expect([...variables.keys()]).toEqual(Object.keys(start));
    for (const [path, variable] of variables) await variable.write(start[path]);

    const optimizer = adamW(parameters, { learningRate: 0.01, weightDecay: 0.1 });
    const step = device.compile(({ x, labels }: Record<string, Tensor>) => {
      const loss = crossEntropy(forward(x, { training: true }), labels);
      optimizer.step(grad(loss, parameters));
      return loss;
    });
    expect(losses).toHaveLength(20);
    for (const [i, expected] of losses.entries()) {
      const { x, labels } = batches[i % batches.length];
      const loss = await step.run({ x: { ...x, dtype }, labels: { ...labels, dtype: "i32" } });
      expect(Math.abs(loss.item() / expected - 1), `step ${i + 1}`).toBeLessThan(1e-4);
    }
  });
});
