import { mkdtemp, readFile, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { openDevice, type Program } from "ggml-ts";
import { openGguf } from "ggml-ts/gguf";
import { adamW, cosineDecay, dataset, fit } from "ggml-ts/train";
import { expect, onTestFinished, test, vi } from "vitest";
import { classifier, RECIPES, readImageSets } from "../../src/cli/image-classifier.js";
import { learningCurves, text } from "../../src/cli/plot.js";
import { idxBytes } from "../support/idx.js";
import { engines } from "../support/kernels.js";
import { removeFolder } from "../support/remove-folder.js";
import { command } from "./support.js";

const SIDE = 6;
const NAMES = [
  "train-images-idx3-ubyte",
  "train-labels-idx1-ubyte",
  "t10k-images-idx3-ubyte",
  "t10k-labels-idx1-ubyte",
];

/** Noisy images, whose class says which pair of rows is bright. */
function stripes(count: number): Buffer[] {
  const labels = Array.from({ length: count }, (_, i) => i % 3);
  const pixels = labels.flatMap((label, item) =>
    Array.from(
      { length: SIDE * SIDE },
      (_, i) => ((item * 31 + i * i * 17) % 101) + (Math.floor(i / SIDE / 2) === label ? 150 : 0),
    ),
  );
  return [idxBytes([count, SIDE, SIDE], pixels), idxBytes([count], labels)];
}
const FILES = [...stripes(300), ...stripes(30)];

/** A change replaces a file's contents, or with null leaves it out. */
async function folderOf(names = NAMES, changes: Record<number, Buffer | null> = {}): Promise<string> {
  const folder = await mkdtemp(join(tmpdir(), "ggml-ts-train-"));
  onTestFinished(() => removeFolder(folder));
  for (const [i, name] of names.entries()) {
    const bytes = changes[i] === undefined ? FILES[i % 4] : changes[i];
    if (bytes !== null) await writeFile(join(folder, name), name.endsWith(".gz") ? gzipSync(bytes) : bytes);
  }
  return folder;
}

test("the MLP learns, and writes its weights and curves", async () => {
  const folder = await folderOf();
  const [output, plot] = [join(folder, "out.gguf"), join(folder, "curves.svg")];
  const result = await command(["train", folder, "--epochs", "3", "-o", output, "--plot", plot]);
  expect(result).toMatchObject({ status: 0, stderr: "", stdout: expect.stringMatching(/\ntest accuracy: 100\.0%\n$/) });
  const file = await openGguf(await readFile(output));
  expect(file.tensors.map(({ name, shape }) => `${name} ${shape}`)).toEqual([
    "hidden.weight 500,36",
    "hidden.bias 500",
    "output.weight 3,500",
    "output.bias 3",
  ]);
  expect((await readFile(plot, "utf8")).match(/<polyline points="([\d.]+,[\d.]+ ?){3}"/g)).toHaveLength(4);
});

test("a CNN run that is killed and resumed ends with the same weights", async () => {
  const folder = await folderOf();
  const [whole, resumed, checkpoint] = ["whole", "resumed", "checkpoint"].map((name) => join(folder, `${name}.gguf`));
  const args = ["train", folder, "--model", "cnn", "--epochs", "30", "--seed", "4", "-t", "1"];
  expect((await command([...args, "-o", whole])).stdout).toMatch(/test accuracy: 100\.0%\n$/);
  args.push("--checkpoint", checkpoint, "-o", resumed);
  await command(args, (child) => child.stdout.on("data", (text) => /epoch +3\//.test(text) && child.kill("SIGKILL")));
  expect((await command([...args, "--seed", "5"])).stderr).toMatch(
    /^ggml-ts: .* was made with --seed 4; resume with the same\n$/,
  );
  expect((await command(args)).stdout).toMatch(/resumed from .* after step [1-9]/);
  expect((await readFile(resumed)).equals(await readFile(whole))).toBe(true);
});

test("an output that cannot be written is refused before training", async () => {
  const folder = await folderOf();
  expect(await command(["train", folder, "--plot", join(folder, "absent", "curves.svg")])).toEqual({
    status: 1,
    stdout: "",
    stderr: expect.stringMatching(/^ggml-ts: cannot write .*absent is missing or read-only\n$/),
  });
});

test.each([
  [NAMES.map((name) => `${name}.gz`)],
  [NAMES.map((name) => name.replace("-idx", ".idx"))],
  [NAMES.map((name) => `emnist-digits-${name.replace("t10k", "test")}.gz`)],
  [[...NAMES, ...NAMES.map((name) => `${name}.gz`)]],
])("finds %s", async (names) => {
  const sets = await readImageSets(await folderOf(names));
  expect(sets).toMatchObject({ training: { size: 300 }, test: { size: 30 }, height: SIDE, width: SIDE, classes: 3 });
});

test.each<[RegExp, Record<number, Buffer | null>]>([
  [/has no t10k-labels-idx1-ubyte, raw or gzipped/, { 3: null }],
  [/train-images-idx3-ubyte is truncated/, { 0: FILES[0].subarray(0, 1000) }],
  [/holds uint8 of shape \[300\], but images must be/, { 0: FILES[1] }],
  [/has 300 images, but .* has 30 labels/, { 1: FILES[3] }],
  [/images of 4 x 9, but the training images are 6 x 6/, { 2: idxBytes([30, 4, 9], new Uint8Array(1080)) }],
  [/label 3 of item 7 is out of range/, { 3: idxBytes([30], new Uint8Array(30).with(7, 3)) }],
])("refuses a folder that %s", async (message, changes) => {
  await expect(readImageSets(await folderOf(NAMES, changes))).rejects.toThrow(message);
});

test("refuses a folder that is missing, or has two data sets", async () => {
  const folder = await folderOf([...NAMES, ...NAMES.map((name) => `fashion-${name}`)]);
  await expect(readImageSets(folder)).rejects.toThrow(/holds several data sets/);
  await expect(readImageSets(join(folder, "absent"))).rejects.toThrow(/absent: there is no such folder/);
});

test("curves can be drawn for no epoch, and for one whose loss is not finite", () => {
  const estimate = (mean: number) => ({ mean, standardError: 0 });
  const training = { loss: estimate(Number.NaN), accuracy: estimate(1) };
  for (const history of [[], [{ epoch: 1, training, skippedSteps: 0, seconds: 1 }]]) {
    expect(learningCurves(history)).not.toMatch(/NaN|Infinity|undefined/);
  }
});

test("a plot's labels and attributes cannot become markup", () => {
  expect(text(1, 2, "<b>&</b>", { class: '"x' })).toBe(
    '<text x="1" y="2" class="&quot;x">&lt;b&gt;&amp;&lt;/b&gt;</text>',
  );
});

for (const { name: backend } of engines) {
  test.each(["mlp", "cnn"] as const)(`no step of training the %s on ${backend} runs on the reference`, async (name) => {
    const device = await openDevice({ backend: backend as "wasm" | "native" });
    onTestFinished(() => device.dispose());
    const { batchSize } = RECIPES[name];
    const model = classifier(device, RECIPES[name], { height: 28, width: 28, classes: 10 }, 0);
    const images = { data: new Uint8Array(batchSize * 784), shape: [batchSize, 28, 28] };
    const data = dataset({ images, labels: new Uint8Array(batchSize) });
    const run = vi.spyOn(Object.getPrototypeOf(device.compile(() => {})), "run");
    onTestFinished(() => run.mockRestore());
    await fit(model, data, {
      optimizer: adamW(model.parameters),
      schedule: cosineDecay(0.1),
      batchSize,
      validation: data,
    });
    const plans = run.mock.calls.map(([inputs], i) =>
      (run.mock.contexts[i] as Program<unknown, unknown>).explain(inputs),
    );
    const steps = (await Promise.all(plans)).flatMap((plan) => plan.steps);
    expect(steps.flatMap(({ ops }) => ops)).toContain("dropout");
    expect(steps.filter((step) => step.backend !== backend)).toEqual([]);
  });
}
