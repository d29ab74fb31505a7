import { customOp, type HostTensor, openDevice, randn, Tensor, tensor, Variable, Weights } from "ggml-ts";
import { ggml_init } from "ggml-ts/compat";
import {
  ggufBytes,
  openGguf,
  openModelFolder,
  openSafetensors,
  tensorsOf,
  writeGguf,
  writeGgufShards,
} from "ggml-ts/gguf";
import { accuracy, adamW, dataset, fit, saveCheckpoint } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { f32, failure, sourceOf } from "./support.js";

const [device, other] = await Promise.all([openDevice(), openDevice({ backend: "reference" })]);
afterAll(() => Promise.all([device.dispose(), other.dispose()]));

const wrong = (value: unknown): never => value as never;
const t = tensor([1, 2]);
const variable = device.variable(f32(1, 2));
const program = device.compile(({ x }) => x.neg());
const source = sourceOf({ w: f32(1) });

const loose = (method: keyof Tensor, ...args: unknown[]): unknown => Reflect.apply(wrong(t[method]), t, args);
const custom = (compute: (output: HostTensor, x: HostTensor) => unknown): Promise<HostTensor> =>
  device.evaluate(customOp({ name: "op", result: (x) => ({ shape: x.shape }), compute })(t));
const unawaited = wrong(Promise.resolve({}));
/** Its folder does not exist, so nothing is written even if a check is missing. */
const nowhere = "no-such-folder/m";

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
  [/^USAGE: .*tensor\(\).*not with new/, () => Reflect.construct(Tensor, [[1, 2]])],
  [/^USAGE: .*device.variable\(\), not with new/, () => Reflect.construct(Variable, [[1, 2]])],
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
  [/^SHAPE: run: input "x": a shape is/, () => program.run({ x: { data: [1], shape: [0.5] } })],
  [/^DTYPE: run: input "x": .*float/, () => program.run({ x: { data: [1], shape: [1], dtype: wrong("float") } })],
  [/^SHAPE: run: input "x": q8_0 needs/, () => program.run({ x: { data: [1], shape: [1], dtype: "q8_0" } })],
  [/^ARGUMENT: run: input "x" must be/, () => program.run({ x: wrong("1") })],
  [/^DTYPE: run: input "x" has 4294967295/, () => program.run({ x: { data: Uint32Array.of(-1), shape: [1] } })],
  [/^SHAPE: write:/, () => variable.write(f32(1, 2, 3))],
  [/^INDEX: 8 bytes from 1 lie outside/, () => variable.readBytes(new Uint8Array(8), 1)],
  [/^USAGE: .*operators do not work on a result.*item/, async () => wrong(await device.evaluate(t.sum())) < 5],
  [/^USAGE: .*operators do not work on a result/, async () => 0 + wrong(await device.evaluate(t.sum()))],
  [/^ARGUMENT: flip: .*too many, 1; put the axes in one array/, () => loose("flip", 0, 1)],
  [/^ARGUMENT: add: .*too many/, () => loose("add", t, { alpha: 2 })],
  [/^ARGUMENT: div: .*too many.*floorDivide/, () => loose("div", 2, { roundingMode: "floor" })],
  [/^ARGUMENT: round: .*too many/, () => loose("round", 2)],
  [/^ARGUMENT: randn: .*too many/, () => Reflect.apply(randn, null, [variable, [2], { deviation: 2 }])],
  [/^ARGUMENT: sum: an axis is a number, not \{"dim":0\}/, () => loose("sum", { dim: 0 })],
  [/^ARGUMENT: sum: keepDims must be true or false/, () => loose("sum", 0, { keepDims: "false" })],
  [/^ARGUMENT: threads must .* not "2"/, () => openDevice({ threads: wrong("2") })],
  [/^SHAPE: reshape: .* not \["a Variable",2\]/, () => loose("reshape", [variable, 2])],
  [/^FORMAT: .*it is JSON; .*name the folder/, () => openGguf(new TextEncoder().encode('{ "model_type": "llama" }'))],
  [/^SHAPE: reshape: .* not a Variable/, () => loose("reshape", variable)],
  [/^USAGE: .*given "x\[0\]", "x\[1\]", threw: .*give it a typed array/, () => program.run({ x: wrong([1, 2]) })],
  [/^USAGE: the compiled function, given "y", threw/, () => program.run({ y: 1 })],
  [/^ARGUMENT: add: .*give it a typed array/, () => device.compile(({ x }) => t.add(x)).run({ x: wrong([1, 2]) })],
  [/^ARGUMENT: tensor: .*call that dtype/, () => tensor(wrong({ data: [1], shape: [1], type: "i32" }))],
  [/^ARGUMENT: .*call that dtype/, () => tensorsOf({ w: wrong({ data: f32(1), shape: [1], type: "f16" }) })],
  [/^USAGE: op: compute returned its values/, () => custom((_, x) => x.data.map((value) => 2 * value))],
  [/^USAGE: op: compute replaced output.data/, () => custom((output) => Reflect.set(output, "data", f32(1)))],
  [/^ARGUMENT: Weights .*not a Promise/, () => new Weights(unawaited)],
  [/^ARGUMENT: .*is an await missing/, () => tensorsOf(unawaited)],
  [/^ARGUMENT: .*is an await missing/, () => ggufBytes(unawaited)],
  [/^ARGUMENT: .*is an await missing/, () => ggufBytes({ metadata: unawaited })],
  [/^ARGUMENT: there is no option "token"/, () => openGguf(nowhere, wrong({ token: "" }))],
  [/^ARGUMENT: there is no option "revision"/, () => openModelFolder(nowhere, wrong({ revision: "" }))],
  [/^ARGUMENT: options go in an object/, () => openSafetensors(nowhere, wrong(null))],
  [/^ARGUMENT: there is no option "type"/, () => writeGguf(nowhere, {}, wrong({ type: "q8_0" }))],
  [/^ARGUMENT: onWarning must be a function/, () => ggufBytes({}, { onWarning: wrong(true) })],
  [/^ARGUMENT: there is no option "maxSize"/, () => writeGgufShards(nowhere, {}, wrong({ maxSize: 1 }))],
  [/^ARGUMENT: .* is a folder; add the start/, () => writeGgufShards(`${nowhere}/`, {})],
  [/^ARGUMENT: .*names one shard of a split model/, () => writeGguf(`${nowhere}-00002-of-00002.gguf`, {})],
  [/^ARGUMENT: .*names a safetensors file/, () => writeGguf(`${nowhere}.safetensors`, {})],
  [/^ARGUMENT: .*names a json file/, () => writeGguf(`${nowhere}.json`, {})],
  [/^ARGUMENT: ggml_init: there is no option "noAlloc"/, () => ggml_init(wrong({ noAlloc: true }))],
  [/^SHAPE: accuracy: .*one class/, () => accuracy(t.unsqueeze(1), t.unsqueeze(1))],
  [
    /^ARGUMENT: saveCheckpoint: "optimiser" would be left out/,
    () => saveCheckpoint(nowhere, wrong({ parameters: variable, optimiser: adamW(variable) })),
  ],
  [
    /^ARGUMENT: fit: the model must be/,
    () => fit(wrong({ parameters: variable }), dataset({ x: f32(1) }), { optimizer: adamW(variable) }),
  ],
])("%s", async (message, action) => {
  expect(await failure(action)).toMatch(message);
});

test("what only looks like a misuse works", async () => {
  const doubled = await custom((output, x) => x.data.map((value, i) => (output.data[i] = 2 * value)));
  expect(`${doubled}`).toBe("f32 [2] [2, 4]");
  const own = new RangeError("the user's own");
  const throwing = device.compile(() => {
    throw own;
  });
  await expect(throwing.run()).rejects.toBe(own);
});
