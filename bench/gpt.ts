// One training step of a small GPT over bytes, written as a user would: pre-norm blocks, learnt positions, no dropout.
import { attention, crossEntropy, type Device, openDevice, type Tensor, type Variable } from "ggml-ts";
import { init, type Layer, layers } from "ggml-ts/train";
import type { Contender } from "./measure.js";
import { hostTensor, randomIntegers } from "./operands.js";
import { ADAMW, snapshot, trainer, trainingTolerance } from "./training.js";
import type { GptStep, Workload } from "./workloads.js";

const [VOCABULARY, WIDTH, HEADS, LAYERS] = [256, 128, 4, 4];

interface Gpt {
  /** In the order of their use, in which PyTorch takes them. */
  readonly variables: Variable[];
  logits(tokens: Tensor): Tensor;
}

function build(device: Device, length: number): Gpt {
  const nn = layers(device, { seed: 0 });
  const small = init.normal(0, 0.02);
  const embedding = nn.embedding(VOCABULARY, WIDTH, { init: small });
  const positions = nn.parameter([length, WIDTH], small);
  const blocks = Array.from({ length: LAYERS }, () => ({
    attentionNorm: nn.layerNorm(WIDTH),
    qkv: nn.linear(WIDTH, 3 * WIDTH),
    projection: nn.linear(WIDTH, WIDTH),
    mlpNorm: nn.layerNorm(WIDTH),
    up: nn.linear(WIDTH, 4 * WIDTH),
    down: nn.linear(4 * WIDTH, WIDTH),
  }));
  const [norm, head] = [nn.layerNorm(WIDTH), nn.linear(WIDTH, VOCABULARY)];
  const rest: Layer[] = [...blocks.flatMap((block) => Object.values(block)), norm, head];
  return {
    variables: [
      embedding.parameters.weight,
      positions,
      ...rest.flatMap(({ parameters }) => Object.values(parameters as Record<string, Variable>)),
    ],
    logits(tokens) {
      let x = embedding.forward(tokens).add(positions);
      for (const { attentionNorm, qkv, projection, mlpNorm, up, down } of blocks) {
        const [q, k, v] = qkv
          .forward(attentionNorm.forward(x))
          .split(WIDTH, -1)
          .map((each) => each.reshape([...tokens.shape, HEADS, WIDTH / HEADS]).transpose(1, 2));
        x = x.add(projection.forward(attention(q, k, v, { causal: true }).transpose(1, 2).reshape(x.shape)));
        x = x.add(down.forward(up.forward(mlpNorm.forward(x)).gelu()));
      }
      return head.forward(norm.forward(x));
    },
  };
}

export async function gptTraining(batch: number, length: number): Promise<Workload> {
  await using device = await openDevice();
  const { variables } = build(device, length);
  const [tokens, targets] = [0, 1].map((seed) =>
    hostTensor(randomIntegers(batch * length, VOCABULARY, seed), [batch, length]),
  );
  const parameters = await snapshot(variables);
  // Only the scores that the mask leaves are counted. The backward pass has two products for each forward one.
  const productsPerToken = LAYERS * (12 * WIDTH ** 2 + (length + 1) * WIDTH) + WIDTH * VOCABULARY;
  return {
    steps: [{ op: "gpt", tokens, targets, heads: HEADS, parameters, adamW: ADAMW }],
    amount: (2 * 3 * batch * length * productsPerToken) / 1e9,
    unit: "GFLOP/s",
    peak: "f32",
    tolerance: trainingTolerance(variables),
  };
}

export function gptTrainer(label: string, device: Device, step: GptStep): Contender {
  const { variables, logits } = build(device, step.tokens.shape[1]);
  const [tokens, targets] = [device.variable(step.tokens), device.variable(step.targets)];
  return trainer(label, device, step, variables, () => crossEntropy(logits(tokens), targets));
}
