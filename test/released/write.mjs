// Writes the files that later versions must open, into the folder of the version that is named, which must hold only program.mjs.
import { readdirSync, writeFileSync } from "node:fs";
import { openDevice } from "ggml-ts";
import { convertToGguf, quantizeGguf, writeGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";

const [version] = process.argv.slice(2);
if (version === undefined) throw new Error("usage: node test/released/write.mjs VERSION");
const file = (name) => new URL(`${version}/${name}`, import.meta.url);
if (readdirSync(file("")).length > 1) throw new Error(`the files of ${version} are written once, and never again`);
const { trainClassifier, tune } = await import(file("program.mjs"));

async function interrupt(run, lastStep, checkpoint) {
  const controller = new AbortController();
  const onStep = ({ step }) => void (step === lastStep && controller.abort());
  await run({ checkpoint, onStep, signal: controller.signal }).catch((error) => {
    if (error.code !== "ABORTED") throw error;
  });
}

const device = await openDevice();
await convertToGguf(new URL("../fixtures/models/llama-tied", import.meta.url), file("model.gguf"));
await quantizeGguf(file("model.gguf"), file("model-q8_0.gguf"), "q8_0");

const model = await loadModel(device, file("model.gguf"), { type: "f32" });
const { adapter, validations } = await tune(model);
await writeGguf(file("adapter.gguf"), adapter);
await interrupt((options) => tune(model, options), 75, { path: file("finetune.checkpoint") });

const classifier = await trainClassifier(device);
const checkpoint = { path: file("fit.checkpoint"), user: () => ({ note: "naïve 数" }) };
await interrupt((options) => trainClassifier(device, options), 7, checkpoint);

writeFileSync(file("uninterrupted.json"), `${JSON.stringify({ classifier, validations })}\n`);
await device.dispose();
