// Multiplies a 3 x 2 matrix by the transpose of a 4 x 2 one. matmul-compat.mjs does the same with ggml's C names.
import { openDevice } from "ggml-ts";

const device = await openDevice();
const product = device.compile(({ a, b }) => b.linear(a)); // b times the transpose of a: ggml_mul_mat(ctx, a, b)

const { shape, data } = await product.run({
  a: { data: Float32Array.of(2, 8, 5, 1, 4, 2, 8, 6), shape: [4, 2] },
  b: { data: Float32Array.of(10, 5, 9, 9, 5, 4), shape: [3, 2] },
});

const [rows, columns] = shape;
for (let row = 0; row < rows; row++) console.log(data.subarray(row * columns, (row + 1) * columns).join(" "));
await device.dispose();
