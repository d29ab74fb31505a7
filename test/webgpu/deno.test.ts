// Deno's WebGPU is wgpu, as Firefox's is, and its shader compiler refuses some things that Dawn's takes.
import { spawnSync } from "node:child_process";
import { expect, test } from "vitest";
import { binaryPath } from "../support/tools.js";

const deno = binaryPath("@deno", "deno");

const SCRIPT = `
  import { attention, compare, openDevice } from "${new URL("../../dist/index.js", import.meta.url)}";
  const data = Float32Array.from({ length: 12 * 64 }, (_, i) => Math.sin(i * i * 0.37));
  const [actual, expected] = await Promise.all(["webgpu", "reference"].map(async (backend) => {
    const device = await openDevice({ backend });
    const [x, half, coded] = ["f32", "f16", "q8_0"].map((dtype) => device.variable({ data, shape: [12, 64], dtype }));
    const heads = x.reshape([1, 2, 6, 64]);
    const results = [x.linear(half), coded.to("f32").softmax(), attention(heads, heads, heads, { causal: true })];
    return device.evaluate(results).finally(() => device.dispose());
  }));
  console.log(JSON.stringify(actual.map((result, i) => compare(result, expected[i]).nmse)));`;

test("wgpu takes the shaders, and they give the reference's results", async () => {
  const env = { ...process.env, DENO_NO_UPDATE_CHECK: "1" };
  const options = { input: SCRIPT, encoding: "utf8", env, timeout: 300_000 } as const;
  const { status, stdout, stderr } = spawnSync(deno, ["run", "--allow-all", "--no-lock", "-"], options);
  expect(status, stderr).toBe(0);
  expect(JSON.parse(stdout).map((nmse) => nmse !== null && nmse < 1e-11)).toEqual([true, true, true]);
});
