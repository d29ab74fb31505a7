// Prints the milliseconds from the first line of a program to its first result.
import { pathToFileURL } from "node:url";

const [folder, threads] = process.argv.slice(2);
const start = performance.now();
const { openDevice } = await import(pathToFileURL(`${folder}/dist/index.js`));
const device = await openDevice({ threads: Number(threads) });
const { data } = await device.compile(({ x }) => x.mul(2).add(1)).run({ x: Float32Array.of(1, 2) });
const milliseconds = performance.now() - start;
if (data.join() !== "3,5") throw new Error(`2x + 1 of 1, 2 gave ${data}`);
console.log(milliseconds);
