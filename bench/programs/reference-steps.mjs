// Feeds a model a prompt and then a token. Prints how many steps of their plans are on the reference backend, and how
// many steps there are.
import { pathToFileURL } from "node:url";

const [folder, threads, path] = process.argv.slice(2);
const { openDevice } = await import(pathToFileURL(`${folder}/dist/index.js`));
const { loadModel } = await import(pathToFileURL(`${folder}/dist/models/index.js`));

const device = await openDevice({ backend: "native", threads: Number(threads) });

// A model keeps its programs to itself, so each is asked for its plan as it is run.
const programs = Object.getPrototypeOf(device.compile((x) => x));
const steps = [];
for (const method of ["run", "runResized"]) {
  const run = programs[method];
  programs[method] = async function (inputs, ...rest) {
    steps.push(...(await this.explain(inputs)).steps);
    return run.call(this, inputs, ...rest);
  };
}

const model = await loadModel(device, path);
const session = model.createSession();
await session.feed(Array.from({ length: 40 }, (_, i) => i));
await session.feed([0]);
if (steps.length === 0) throw new Error("the model ran no program that this one saw");
console.log(steps.filter(({ backend }) => backend === "reference").length);
console.log(steps.length);
