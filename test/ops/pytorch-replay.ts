// Replays the values and gradients that were recorded from PyTorch.
import type * as api from "ggml-ts";
import { type Device, grad, type Tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { isQuantized } from "../../src/dtypes/layout.js";
import { dense, gapped, permuted } from "./layouts.js";
import {
  type Case,
  difference,
  FAMILIES,
  type Recorded,
  recordedFor,
  signature,
  weightedSum,
} from "./pytorch-fixture.js";

/** Frozen variables are the inputs that a backend may repack. */
export const WAYS = [
  { title: "dense", arrange: dense, frozen: false },
  { title: "frozen", arrange: dense, frozen: true },
  { title: "permuted", arrange: permuted, frozen: false },
  { title: "gapped", arrange: gapped, frozen: false },
];

export const families = await Promise.all(
  FAMILIES.map(async (family) => {
    const cases: Record<string, Case> = (await import(`./cases/${family}.ts`)).CASES;
    const all = recordedFor(family);
    return { family, cases, all, names: [...new Set(all.map(({ name }) => name))] };
  }),
);

/** A case that is named for a Tensor method, and is not listed, calls that method with its other inputs. */
const method =
  (name: string): Case =>
  (x, ...rest) =>
    Reflect.get(x, name).apply(x, rest);

/** What differs from PyTorch, for one case with its inputs held in one way. */
async function replay(device: Device, ours: Case, recorded: Recorded, way: (typeof WAYS)[number]): Promise<string[]> {
  const arranged = recorded.inputs.map(way.arrange);
  const program = device.compile((stored: Tensor[]) => {
    const inputs = stored.map((each, i) => arranged[i].view(each));
    const value = ours(...inputs);
    const wanted = inputs.map((input, i) => recorded.gradients[i] && input);
    return [
      isQuantized(value.dtype) ? value.to("f32") : value,
      ...(wanted.some(Boolean) ? grad(weightedSum(value), wanted) : []),
    ];
  });
  const results = await program.run(
    arranged.map(({ stored }) => (way.frozen ? device.variable(stored, { frozen: true }) : stored)),
  );
  return [recorded.value, ...recorded.gradients].flatMap((expected, i) => {
    const fault = expected && difference(results[i] as api.HostTensor, expected, recorded);
    return fault ? [`${i === 0 ? "the value" : `gradient ${i - 1}`}: ${fault}`] : [];
  });
}

/** Declares a test for each op, with its inputs held in each of these ways. */
export function testAgainstPyTorch(device: Device, ways: typeof WAYS): void {
  for (const { family, cases, all, names } of families) {
    test.each(names)(`${family}: %s`, async (name) => {
      const faults: string[] = [];
      for (const recorded of all.filter((each) => each.name === name)) {
        for (const way of ways) {
          const found = await replay(device, cases[name] ?? method(name), recorded, way).catch((error) => [
            String(error),
          ]);
          faults.push(...found.map((fault) => `${recorded.inputs.map(signature).join(" ")}, ${way.title}: ${fault}`));
        }
      }
      if (faults.length > 0) expect.fail(faults.join("\n"));
    });
  }
}
