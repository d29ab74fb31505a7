import { readFileSync } from "node:fs";
import { crossEntropy, type Device, grad, type HostValues, ones, openDevice, type Tensor, Weights } from "ggml-ts";
import { ggufBytes, openGguf } from "ggml-ts/gguf";
import { type AdamWOptions, adamW } from "ggml-ts/train";
import { afterAll, describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

type Run = Record<"losses" | "weight" | "mean" | "meanSquare", number[]> & { rates: number[] | null };

/** From test/oracles/adamw.py. */
const pytorch: Record<"defaults" | "tuned" | "scheduled", Run> & {
  layers: { weight: HostValues; bias: HostValues }[];
  batches: { x: HostValues; labels: number[] }[];
} = JSON.parse(readFileSync(new URL("../fixtures/adamw.json", import.meta.url), "utf8"));

const TUNED: AdamWOptions = { learningRate: 0.03, betas: [0.8, 0.95], eps: 1e-3, weightDecay: 0.3 };

function batch(step: number): { x: HostValues; labels: Int32Array } {
  const { x, labels } = pytorch.batches[step % pytorch.batches.length];
  return { x, labels: Int32Array.from(labels) };
}

function trainer(device: Device, options?: AdamWOptions) {
  const [first, tied, output] = pytorch.layers.map(({ weight, bias }) => ({
    weight: device.variable(weight),
    bias: device.variable(bias),
  }));
  const parameters = { hidden: [first, tied, tied], output };
  const optimizer = adamW(parameters, options);
  const program = device.compile(
    ({ x, labels, learningRate }: { x: Tensor; labels: Tensor; learningRate?: Tensor }) => {
      const hidden = parameters.hidden.reduce((h, { weight, bias }) => h.linear(weight, bias).tanh(), x);
      const loss = crossEntropy(hidden.linear(output.weight, output.bias), labels);
      optimizer.step(grad(loss, parameters), { learningRate });
      return loss;
    },
  );
  const variables = [first, tied, output].flatMap((layer) => Object.values(layer));
  const everything = new Weights([...variables.map((each, i) => [`${i}`, each] as const), ...optimizer.state]);
  return { output, optimizer, program, everything, snapshot: () => ggufBytes({ tensors: everything }) };
}

function largestError(
  actual: ArrayLike<number>,
  expected: number[],
  scale = (value: number) => Math.abs(value),
): number {
  expect(actual).toHaveLength(expected.length);
  return Math.max(...expected.map((value, i) => Math.abs(actual[i] - value) / scale(value)));
}

await describeEachDevice((device) => {
  test.each([
    ["defaults", undefined],
    ["tuned", TUNED],
    ["scheduled", { betas: [0, 0.999] }],
  ] as const)("20 steps follow PyTorch: %s", async (name, options) => {
    const expected = pytorch[name];
    const { output, optimizer, program } = trainer(device, options);
    const plansBefore = device.stats.plans;
    const losses: number[] = [];
    for (let step = 0; step < 20; step++) {
      losses.push((await program.run({ ...batch(step), learningRate: expected.rates?.[step] })).item());
    }
    expect(largestError(losses, expected.losses)).toBeLessThan(1e-4);
    expect(device.stats.plans - plansBefore).toBe(1);
    expect((await optimizer.state.get("step").read()).item()).toBe(20);
    for (const key of ["weight", "mean", "meanSquare"] as const) {
      const { data } = await (key === "weight" ? output.weight : optimizer.state.get(`${key}.output.weight`)).read();
      const largest = Math.max(...expected[key].map(Math.abs));
      expect(largestError(data, expected[key], () => largest)).toBeLessThan(1e-5);
    }
  });

  test("a failed or aborted run changes no weight, moment or count", async () => {
    const { program, snapshot } = trainer(device, TUNED);
    await program.run(batch(0));
    const before = await snapshot();
    const labels = Int32Array.of(0, 1, 2, 0, 1, 3);
    await expect(program.run({ ...batch(1), labels })).rejects.toMatchObject({
      code: "INDEX",
      message: expect.stringMatching(/crossEntropy: index 3 .* size 3/),
    });
    await expect(program.run(batch(1), { signal: AbortSignal.abort() })).rejects.toMatchObject({ code: "ABORTED" });
    expect(await snapshot()).toEqual(before);
    expect((await program.run(batch(1))).item()).toBeCloseTo(pytorch.tuned.losses[1], 5);
  });

  test("a label out of range fails a step that returns no loss", async () => {
    const logits = device.variable({ shape: [1, 3] });
    const optimizer = adamW(logits);
    const program = device.compile((label: Tensor) => optimizer.step(grad(crossEntropy(logits, label), logits)));
    await expect(program.run(Int32Array.of(-1))).rejects.toMatchObject({ code: "INDEX" });
    expect((await optimizer.state.get("step").read()).item()).toBe(0);
  });

  test("a run that is aborted on the way takes a whole step or none", async () => {
    const weight = device.variable({ shape: [64, 64] });
    const optimizer = adamW(weight, { learningRate: 0.25, weightDecay: 0 });
    const program = device.compile(() => {
      let busy = ones([64, 64]);
      for (let i = 0; i < 200; i++) busy = busy.matmul(weight).tanh();
      optimizer.step(ones([64, 64]));
      return busy;
    });
    await program.explain();
    let steps = 0;
    for (const delay of [0, 1, 2, 4]) {
      await program.run(undefined, { signal: AbortSignal.timeout(delay) }).then(
        () => steps++,
        (error) => expect(error.code).toBe("ABORTED"),
      );
      expect((await optimizer.state.get("step").read()).item()).toBe(steps);
      // Under a constant gradient, each step moves by the learning rate.
      const [weights, means] = await Promise.all([weight.read(), optimizer.state.get("mean").read()]);
      for (const value of new Set(weights.data)) expect(value).toBeCloseTo(-0.25 * steps, 5);
      for (const value of new Set(means.data)) expect(value).toBeCloseTo(1 - 0.9 ** steps, 5);
    }
  });

  test("training resumes from saved state with the same bits", async () => {
    const [original, resumed] = [trainer(device, TUNED), trainer(device, TUNED)];
    for (let step = 0; step < 3; step++) await original.program.run(batch(step));
    const file = await openGguf(await original.snapshot());
    for (const [name, variable] of resumed.everything) await variable.write(await file.read(name));
    for (const { program } of [original, resumed]) await program.run(batch(3));
    expect(await resumed.snapshot()).toEqual(await original.snapshot());
  });

  test("an f16 parameter has f32 moments, and a Variable can be the learning rate", async () => {
    const weight = device.variable({ data: [1], shape: [1], dtype: "f16" });
    const learningRate = device.variable(0.25);
    const optimizer = adamW(weight, { learningRate, weightDecay: 0 });
    // The square of this gradient overflows f16.
    const program = device.compile(() => optimizer.step(grad(weight.mul(1000), weight)));
    await program.run();
    await learningRate.write(0.5);
    await program.run();
    expect((await weight.read()).item()).toBe(0.25);
  });
});

describe("misuse", async () => {
  const [device, other] = [await openDevice({ backend: "reference" }), await openDevice({ backend: "reference" })];
  afterAll(() => Promise.all([device.dispose(), other.dispose()]));
  const [w, b] = [device.variable({ shape: [2, 3] }), device.variable({ shape: [2] })];
  const step = (gradients: unknown, options?: object) => () =>
    adamW<unknown>({ w, more: [b] }).step(gradients, options);

  test.each<[string, RegExp, () => unknown]>([
    [
      "USAGE",
      /adamW: parameter "a\[0\]" is frozen.*frozen: false/,
      () => adamW({ a: [device.variable(1, { frozen: true })] }),
    ],
    ["USAGE", /"x" is on another device/, () => adamW({ w, x: other.variable(1) })],
    ["DTYPE", /"n" is i32/, () => adamW({ n: device.variable(Int32Array.of(1)) })],
    ["ARGUMENT", /"t" must be a Variable, not a Tensor/, () => adamW({ t: w.neg() })],
    ["ARGUMENT", /no parameters/, () => adamW({})],
    ["ARGUMENT", /two entries have the path "a.b"/, () => adamW({ "a.b": w, a: { b } })],
    ["ARGUMENT", /no option "lr"/, () => adamW(w, { lr: 1 } as object)],
    ["ARGUMENT", /learningRate .* -1/, () => adamW(w, { learningRate: -1 })],
    ["ARGUMENT", /betas\[1\] .* below 1/, () => adamW(w, { betas: [0.9, 1] })],
    ["ARGUMENT", /betas must be two numbers/, () => adamW(w, { betas: 0.9 } as object)],
    ["ARGUMENT", /eps .* NaN/, () => adamW(w, { eps: Number.NaN })],
    ["ARGUMENT", /"more\[0\]" has no gradient/, step({ w, more: b })],
    ["ARGUMENT", /gradient "x" has no parameter/, step({ w, more: [b], x: b })],
    ["ARGUMENT", /must be a Tensor, not the number 1/, step({ w: 1, more: [b] })],
    ["SHAPE", /"w" is .*\[2, 3\].*gradient is .*\[2\]/, step({ w: b, more: [b] })],
    ["SHAPE", /learningRate must have one element/, step({ w, more: [b] }, { learningRate: b })],
    ["USAGE", /inside a function given to device.compile/, step({ w, more: [b] })],
  ])("%s: %s", (code, message, misuse) => {
    expect(misuse).toThrow(
      expect.objectContaining({ name: "GgmlError", code, message: expect.stringMatching(message) }),
    );
  });

  test("state is kept once for a tied parameter, and disposal frees it alone", async () => {
    const bytesBefore = device.stats.variableBytes;
    const optimizer = adamW({ w, tied: w });
    expect(optimizer.state.tensors.map(({ name }) => name)).toEqual(["step", "mean.w", "meanSquare.w"]);
    await optimizer.dispose();
    await optimizer.dispose();
    expect(device.stats.variableBytes).toBe(bytesBefore);
    expect((await w.read()).shape).toEqual([2, 3]);
    expect(() => optimizer.step({ w, tied: w })).toThrow(expect.objectContaining({ code: "DISPOSED" }));
  });
});
