// Two ways in which the backward pass saves memory. Neither may change a gradient.
import {
  arange,
  attention,
  checkpoint,
  compare,
  grad,
  layerNorm,
  openDevice,
  type Tensor,
  tensor,
  where,
} from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { Dice } from "../support/dice.js";
import { describeEachDevice } from "../support/each-device.js";

const dice = new Dice(1);
const random = (...shape: number[]) => tensor(dice.integers(shape, -100, 100)).div(100);
const weighted = (y: Tensor) => y.mul(arange(y.size).sin().reshape(y.shape)).sum();

const block = (x: Tensor, up: Tensor, down: Tensor) => x.add(layerNorm(x).linear(up).gelu().softmax().linear(down));

await describeEachDevice((device) => {
  const expectSame = async (actual: Tensor[], expected: Tensor[]) => {
    const [got, want] = [await device.evaluate(actual), await device.evaluate(expected)];
    for (const [i, each] of got.entries()) {
      expect(want[i].data.some((value) => value !== 0)).toBe(true);
      expect(compare(each, want[i]).nmse, `gradient ${i}`).toBeLessThan(1e-10);
    }
  };

  test("checkpoints give the same gradients, for arguments, views and captured weights that depend on each other", async () => {
    const [x, up] = [random(6, 4).transpose(), device.variable(dice.integers([9, 6]))];
    const down = up.transpose().mul(0.1);
    const gradients = (wrap: typeof checkpoint) => {
      const once = wrap((h: Tensor) => block(h, up, down));
      const first = grad(weighted(wrap((h: Tensor) => once(once(h)))(x)), [x, up]);
      return [...first, ...grad(weighted(first[0]), [x, up])];
    };
    await expectSame(
      gradients(checkpoint),
      gradients((body) => body),
    );
  });

  // The reference would take minutes at a size that needs several runs.
  if (device.info.backend !== "reference") {
    test.each([true, false])("attention's gradient in several runs of queries, causal %s", async (causal) => {
      const [queries, keys, length] = [150, 4200, 4190];
      const inputs = [random(4, queries, 4), random(2, keys, 4), random(2, keys, 3), random(queries, keys)];
      const [q, k, v, mask] = inputs;
      const perHead = (x: Tensor) =>
        x
          .unsqueeze(1)
          .expand([2, 2, ...x.shape.slice(1)])
          .flatten(0, 1);
      const last = causal
        ? arange(queries)
            .add(length - queries)
            .unsqueeze(1)
        : length - 1;
      const scores = q.matmul(perHead(k).transpose()).mul(0.5).add(mask);
      const plain = where(arange(keys).le(last), scores, Number.NEGATIVE_INFINITY).softmax().matmul(perHead(v));
      await expectSame(
        grad(weighted(attention(q, k, v, { causal, length, mask })), inputs),
        grad(weighted(plain), inputs),
      );
    });
  }
});

describe("the planned memory", async () => {
  const device = await openDevice();
  afterAll(() => device.dispose());
  const zeros = (...shape: number[]) => device.variable({ shape });
  const arena = async (body: () => unknown) => (await device.compile(body).explain()).arenaBytes;

  test("of 16 checkpointed blocks is under a quarter", async () => {
    const [x, up, down] = [zeros(512, 32), zeros(256, 32), zeros(32, 256)];
    const train = (layer: (h: Tensor) => Tensor) => () =>
      grad(Array.from({ length: 16 }).reduce(layer, x).square().sum(), [up, down]);
    const plain = (h: Tensor) => block(h, up, down);
    const saving = checkpoint(plain);
    expect(await arena(train((h) => saving(h)))).toBeLessThan((await arena(train(plain))) / 4);
  });

  test("of attention's backward pass is a small part of one score matrix", async () => {
    const inputs = [zeros(8, 4096, 16), zeros(8, 4096, 16), zeros(8, 4096, 16)] as const;
    const bytes = await arena(() =>
      grad(
        attention(...inputs, { causal: true })
          .square()
          .sum(),
        inputs,
      ),
    );
    expect(bytes).toBeLessThan((8 * 4096 * 4096 * 4) / 8);
  });
});

test("a gradient for a value inside a checkpoint is refused, not zero", () => {
  const inside: Tensor[] = [];
  const loss = checkpoint((x: Tensor) => inside[inside.push(x.exp()) - 1].sum())(tensor([1]));
  expect(() => grad(loss, inside)).toThrow(expect.objectContaining({ code: "GRADIENT" }));
});
