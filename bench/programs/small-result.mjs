// Prints the milliseconds from the first line of a program to its first result.
const start = performance.now();
const { openDevice } = await import("ggml-ts");
const device = await openDevice({ threads: Number(process.argv[2]) });
const { data } = await device.compile(({ x }) => x.mul(2).add(1)).run({ x: Float32Array.of(1, 2) });
const milliseconds = performance.now() - start;
if (data.join() !== "3,5") throw new Error(`2x + 1 of 1, 2 gave ${data}`);
console.log(milliseconds);
