import { openDevice, type Tensor, tensor, type Variable } from "ggml-ts";
import { adamW } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { f32, failure, sourceOf } from "./support.js";

const [device, other] = await Promise.all([openDevice(), openDevice({ backend: "reference" })]);
afterAll(() => Promise.all([device.dispose(), other.dispose()]));

const wrong = (value: unknown): never => value as never;
const t = tensor([1, 2]);
const variable = device.variable(f32(1, 2));
const program = device.compile(({ x }) => x.neg());
const source = sourceOf({ w: f32(1) });

async function leaked<T extends Tensor>(input: Variable | number): Promise<T> {
  let escaped: unknown;
  await device
    .compile((x: Tensor) => {
      escaped = x;
    })
    .run(input);
  return escaped as T;
}

test.each<[RegExp, () => unknown]>([
  [/^USAGE: Tensor\(f32 \[2\]\) holds no data.*t\.mul\(2\)/, () => wrong(t) * 2],
  [/^USAGE: Variable.* holds no data/, () => wrong(variable) > 0],
  [/^ARGUMENT: openDevice: there is no option "thread"/, () => openDevice(wrong({ thread: 2 }))],
  [/^ARGUMENT: openDevice: options go in an object/, () => openDevice(wrong("wasm"))],
  [/^ARGUMENT: there is no backend "cuda"/, () => openDevice({ backend: wrong("cuda") })],
  [/^ARGUMENT: threads must be a whole number/, () => openDevice({ threads: 0 })],
  [/^ARGUMENT: run: there is no option "abort"/, () => program.run({ x: 1 }, wrong({ abort: true }))],
  [
    /^ARGUMENT: run: signal must be an AbortSignal.*not an AbortController/,
    () => program.run({ x: 1 }, { signal: wrong(new AbortController()) }),
  ],
  [/^ARGUMENT: evaluate: signal must be an AbortSignal/, () => device.evaluate(t, { signal: wrong(true) })],
  [/^ARGUMENT: load: signal must be an AbortSignal/, () => device.load(source, { signal: wrong({}) })],
  [/^ARGUMENT: load: onProgress must be a function/, () => device.load(source, { onProgress: wrong(true) })],
  [/^ARGUMENT: frozen must be true or false/, () => device.load(source, { frozen: wrong(["w"]) })],
  [/^ARGUMENT: load needs a source.*await/, () => device.load(wrong(Promise.resolve(source)))],
  [/^ARGUMENT: capture: names must be an array of strings/, () => program.capture({ x: 1 }, { names: wrong("y") })],
  [/^ARGUMENT: adamW: there is no option "lr"/, () => adamW(variable, wrong({ lr: 1 }))],
  [/^ARGUMENT: run: input "x" is a Tensor/, () => program.run({ x: wrong(t) })],
  [/^SHAPE: run: input "x" has 2 values.*takes 3/, () => program.run({ x: { data: [1, 2], shape: [3] } })],
  [/^USAGE.*another device/, () => program.run({ x: other.variable(1) })],
  [/^USAGE.*another device/, () => other.evaluate(variable.neg())],
  [/^USAGE.*cannot be async/, () => device.compile(() => Promise.reject(new Error("unheard"))).run()],
  [/^ARGUMENT.*output "n" must be a Tensor/, () => device.compile(() => ({ n: 1 })).run()],
  [/^USAGE: assign: works only inside/, () => variable.assign(0)],
  [
    /^USAGE: assign:.*is frozen/,
    () => device.compile((x: Variable) => x.assign(0)).run(device.variable(1, { frozen: true })),
  ],
  [/^USAGE.*input of another compiled function/, async () => device.evaluate(await leaked(1))],
  [/^USAGE.*only stands for an argument/, async () => (await leaked<Variable>(variable)).read()],
  [/^SHAPE: write:/, () => variable.write(f32(1, 2, 3))],
  [/^INDEX: 8 bytes from 1 lie outside/, () => variable.readBytes(new Uint8Array(8), 1)],
])("%s", async (message, action) => {
  expect(await failure(action)).toMatch(message);
});
