// Each layer loads the state dict of its twin in torch.nn, and gives the same results, gradients and buffers.
import { readFileSync } from "node:fs";
import {
  arange,
  checkpoint,
  compare,
  type DeviceOptions,
  type DType,
  grad,
  type HostBytes,
  type HostData,
  scan,
  type Tensor,
  Weights,
  zeros,
} from "ggml-ts";
import {
  type AttentionLayerOptions,
  type Layer,
  type Layers,
  layers,
  loadStateDict,
  type RecurrentLayerOptions,
  stateDict,
} from "ggml-ts/train";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

type Stored = Record<string, [DType, number[], string]>;
type Tensors = Record<string, Tensor>;
type Case = { name: string; training: boolean } & Record<
  "stateDict" | "inputs" | "results" | "gradients" | "buffers",
  Stored
>;

/** From test/oracles/nn_layers.py. */
const CASES: Case[] = readFileSync(new URL("../fixtures/nn-layers.jsonl", import.meta.url), "utf8")
  .trim()
  .split("\n")
  .map((line) => JSON.parse(line));

const mapValues = <A, B>(record: Record<string, A>, change: (value: A) => B): Record<string, B> =>
  Object.fromEntries(Object.entries(record).map(([name, value]) => [name, change(value)]));

const decoded = (stored: Stored): Record<string, HostBytes> =>
  mapValues(stored, ([dtype, shape, text]) => ({ dtype, shape, bytes: new Uint8Array(Buffer.from(text, "base64")) }));

/** Without a `call`, the layer's `forward` takes the input `x`. */
type Subject = Layer & { call?(inputs: Tensors, training: boolean): Tensors };

function attending(options: AttentionLayerOptions, causal = false): (nn: Layers) => Subject {
  return (nn) => {
    const layer = nn.multiheadAttention(8, 2, options);
    const call: Subject["call"] = ({ x, padding, ...rest }, training) => ({
      output: layer.forward(x, { ...rest, keyPaddingMask: padding, causal, training }),
    });
    return { ...layer, call };
  };
}

const penalized = (layer: Layer): Layer => ({
  ...layer,
  forward: (x, mode) => grad(layer.forward(x, mode).sin().sum(), x),
});

function recurring(kind: "lstm" | "gru"): Record<string, (nn: Layers) => Subject> {
  const variants: Record<string, RecurrentLayerOptions> = {
    [kind]: {},
    [`${kind}, stacked in both directions`]: { numLayers: 2, bidirectional: true, batchFirst: false },
    [`${kind} of packed sequences`]: { bidirectional: true, bias: false },
    [`${kind} of one position without a batch`]: { numLayers: 2, dropout: 0.5 },
    [`${kind} that drops everything`]: { numLayers: 2, dropout: 1 },
  };
  const withOptions = mapValues(variants, (options) => (nn: Layers) => {
    const layer = nn[kind](3, 4, options);
    const call: Subject["call"] = ({ x, lengths, ...state }, training) => {
      const initial = state.hidden && (state as never);
      const { output, final } = layer.forwardWithState(x, { initial, lengths, training });
      return { output, ...final };
    };
    return { ...layer, call };
  });
  return {
    ...withOptions,
    [`${kind} of a full vector of items`]: (nn) => nn[kind](1, 16),
    [`${kind}, differentiated twice`]: (nn) => penalized(nn[kind](3, 4)),
    [`${kind} in a checkpoint`]: (nn) => {
      const layer = nn[kind](3, 4);
      return { ...layer, forward: checkpoint((x: Tensor) => layer.forward(x)) };
    },
    [`${kind} in a scan`]: (nn) => {
      const layer = nn[kind](3, 4);
      return { ...layer, forward: (x) => scan((_, item) => [null, layer.forward(item)], null, x)[1] };
    },
    [`${kind} of a scan's constant`]: (nn) => {
      const layer = nn[kind](3, 4);
      const forward = (x: Tensor): Tensor => {
        const start = { hidden: zeros([1, 4]), ...(kind === "lstm" && { cell: zeros([1, 4]) }) };
        const body = (initial: typeof start): [typeof start, Tensor] => {
          const { output, final } = layer.forwardWithState(x, { initial: initial as never });
          return [final, output.add(layer.forward(x))];
        };
        return scan(body, start, null, { length: 2 })[1].flatten(0, 1);
      };
      return { ...layer, forward };
    },
  };
}

const SUBJECTS: Record<string, (nn: Layers) => Subject> = {
  "batchNorm of vectors": (nn) => nn.batchNorm(5),
  "batchNorm of images": (nn) => nn.batchNorm(3, { eps: 0.1, momentum: 0.3 }),
  "batchNorm of one volume": (nn) => nn.batchNorm(2, { momentum: null, affine: false }),
  "batchNorm in evaluation": (nn) => nn.batchNorm(3),
  "batchNorm without tracking": (nn) => nn.batchNorm(3, { trackRunningStats: false }),
  "batchNorm called twice": (nn) => {
    const norm = nn.batchNorm(3, { momentum: null });
    return { ...norm, forward: (x, mode) => norm.forward(norm.forward(x, mode).square(), mode) };
  },
  "batchNorm in a sequence": (nn) =>
    nn.sequential([
      nn.conv2d(2, 3, 2, { bias: false }),
      nn.batchNorm(3),
      (x) => x.tanh(),
      nn.dropout(0),
      nn.linear(3, 2),
    ]),
  groupNorm: (nn) => nn.groupNorm(2, 6),
  "groupNorm without parameters": (nn) => nn.groupNorm(3, 6, { eps: 0.1, affine: false }),
  convTranspose1d: (nn) => nn.convTranspose1d(3, 2, 4, { stride: 2, padding: 1 }),
  convTranspose2d: (nn) =>
    nn.convTranspose2d(4, 6, [3, 2], { stride: [2, 1], padding: [1, 0], outputPadding: [1, 0], groups: 2 }),
  "convTranspose2d without a batch": (nn) => nn.convTranspose2d(2, 1, 2, { dilation: 2, bias: false }),
  "conv1d with same padding": (nn) => nn.conv1d(2, 3, 4, { padding: "same" }),
  "conv2d with same padding": (nn) => nn.conv2d(2, 3, [2, 3], { padding: "same", dilation: [1, 2] }),
  "conv2d with uneven padding": (nn) =>
    nn.conv2d(2, 3, 3, {
      stride: 2,
      padding: [
        [0, 1],
        [2, 0],
      ],
    }),
  "multiheadAttention of itself": attending({}),
  "multiheadAttention, causal": attending({ bias: false }, true),
  // A dropout that drops nothing checks the path that stores the scores.
  "multiheadAttention, causal over more keys": attending({ dropout: 1e-12 }, true),
  "multiheadAttention across": attending({}),
  "multiheadAttention of other widths": attending({ kdim: 3, vdim: 6, batchFirst: false }),
  "multiheadAttention without a batch": attending({ dropout: 0.5 }),
  "batchNorm, differentiated twice": (nn) => penalized(nn.batchNorm(3)),
  ...recurring("lstm"),
  ...recurring("gru"),
};

function expectClose(actual: Record<string, HostData>, expected: Stored): void {
  expect(Object.keys(actual).sort()).toEqual(Object.keys(expected).sort());
  for (const [name, values] of Object.entries(decoded(expected))) {
    const { close, summary } = compare(actual[name], values);
    expect(close, `${name}: ${summary}`).toBe(true);
  }
}

test("every subject has a case", () => expect(CASES.map(({ name }) => name)).toEqual(Object.keys(SUBJECTS)));

// These sizes are never split among threads.
const isSingleThreaded = ({ threads }: DeviceOptions): boolean => threads === 1;

await describeEachDevice((device) => {
  test.each(CASES)("$name", async (pytorch) => {
    const { training } = pytorch;
    const layer = SUBJECTS[pytorch.name](layers(device));
    await using source = new Weights(mapValues(decoded(pytorch.stateDict), (values) => device.variable(values)));
    expect(stateDict(layer).tensors).toEqual(expect.arrayContaining([...source.tensors]));
    await loadStateDict(layer, source);

    const program = device.compile((inputs: Tensors) => {
      const results = layer.call?.(inputs, training) ?? { output: layer.forward(inputs.x, { training }) };
      const terms = Object.values(results).map((y) => y.flatten().mul(arange(y.size).to("f32").sin()).sum());
      const reals = Object.entries(inputs).filter(([, { dtype }]) => dtype === "f32");
      const targets = Object.fromEntries<Tensor>([...reals, ...stateDict({ parameters: layer.parameters })]);
      return {
        results,
        gradients: grad(
          terms.reduce((sum, term) => sum.add(term)),
          targets,
        ),
      };
    });
    const { results, gradients } = await program.run(decoded(pytorch.inputs));
    expectClose(results, pytorch.results);
    expectClose(gradients, pytorch.gradients);
    const buffers = Object.fromEntries(stateDict({ parameters: {}, state: layer.state }));
    expectClose(await device.evaluate(buffers), pytorch.buffers);
  });
}, isSingleThreaded);
