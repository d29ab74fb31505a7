// The ResNet-18 example against timm. Its weights (47 MB) come from the Hugging Face cache, or are downloaded into it.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { compare, openDevice } from "ggml-ts";
import { openModelFolder, openSafetensors } from "ggml-ts/gguf";
import { describe, expect, onTestFinished, test } from "vitest";
import { loadResnet18, resnet18 } from "../../examples/resnet18-network.mjs";
import { ROOT } from "../api/installed.js";
import { engines } from "../support/kernels.js";

const fixture = (name: string): string => join(ROOT, "test/fixtures/resnet18", name);
const topFives = JSON.parse(readFileSync(fixture("expected.json"), "utf8"));

/** As in test/oracles/resnet18.py. */
const pattern = Float32Array.from({ length: 3 * 224 * 224 }, (_, i) => ((Math.floor((i * i) / 997) % 256) - 128) / 64);

function example(...args: string[]): Promise<{ status: unknown; stdout: string; stderr: string }> {
  return new Promise((resolve) =>
    execFile(process.execPath, [join(ROOT, "examples/resnet18.mjs"), ...args], (error, stdout, stderr) =>
      resolve({ status: error?.code ?? 0, stdout, stderr }),
    ),
  );
}

describe.each(engines.map((engine) => engine.name))("on %s", (backend) => {
  test("the logits are timm's, and every step has a fast kernel", async () => {
    const device = await openDevice({ backend });
    onTestFinished(() => device.dispose());
    const weights = await loadResnet18(device, await openModelFolder("hf:timm/resnet18.a1_in1k"));
    const program = device.compile(({ images }) => resnet18(weights, images));
    const inputs = { images: { data: pattern, shape: [1, 3, 224, 224] } };
    const file = await openSafetensors(fixture("pattern.safetensors"));
    const expected = await file.read("logits").finally(() => file.close());

    expect(compare(await program.run(inputs), expected).largestError).toBeLessThan(1e-3);
    expect(new Set((await program.explain(inputs)).steps.map((step) => step.backend))).toEqual(new Set([backend]));
  });

  test.each(Object.keys(topFives))("the command gives timm's top five for %s", async (photo) => {
    const { status, stdout, stderr } = await example(fixture(photo), "--backend", backend);
    expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
    const lines = [...stdout.matchAll(/([\d.]+)% {2}(.*)/g)];
    expect(lines.map((line) => line[2])).toEqual(topFives[photo].map(({ label }) => label));
    expect(Math.abs(Number(lines[0][1]) - topFives[photo][0].percent)).toBeLessThan(1);
  });
});

test.each([
  [[join(ROOT, "README.md")], /^cannot read .*README\.md as an image: .*\n$/],
  [[], /^usage: .*\n$/],
])("the command fails with one line when given %j", async (args, message) => {
  expect(await example(...args)).toEqual({ status: 1, stdout: "", stderr: expect.stringMatching(message) });
});
