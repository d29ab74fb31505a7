// Type-checked against the built declarations, and never run.
import {
  conv1d,
  crossEntropy,
  grad,
  type HostTensor,
  openDevice,
  type Tensor,
  tensor,
  type Variable,
  zeros,
} from "ggml-ts";
import { ggml_add, ggml_init, ggml_new_tensor_1d } from "ggml-ts/compat";
import { openGguf } from "ggml-ts/gguf";
import { adamW } from "ggml-ts/train";

declare const samples: Float32Array;
declare const params: { layers: { weight: Variable }[] };
declare function model(parameters: typeof params, x: Tensor): Tensor;
const optimizer = adamW(params);

const device = await openDevice();
const weights = await device.load(await openGguf("model.gguf"));

const encode = device.compile(({ audio }) => ({
  features: conv1d(audio, weights.get("weight"), { stride: 5 }).gelu(),
}));
const { features } = await encode.run({ audio: { data: samples, shape: [1, 1, 297328] } });
features.shape satisfies readonly number[];

const step = device.compile(({ x, y }) => {
  const loss = crossEntropy(model(params, x), y);
  optimizer.step(grad(loss, params));
  return { loss };
});
(await step.run({ x: features, y: Int32Array.of(1) })).loss satisfies HostTensor;
await device.dispose();

await using scoped = await openDevice();
const append = scoped.compile(({ cache, row }: { cache: Variable; row: Tensor }) => [cache.add(row)] as const);
(await append.run({ cache: weights.get("cache"), row: 1 })) satisfies [HostTensor];
const total = weights.get("weight").sum();
grad(total, { weights }).weights satisfies Record<string, Tensor>;
adamW(weights).step(grad(total, weights));

// @ts-expect-error: host data cannot stand for a Variable.
append.run({ cache: samples, row: 1 });
// @ts-expect-error: a Tensor holds no data to run on.
encode.run({ audio: total });
// @ts-expect-error: nor any to read.
total.data;
// @ts-expect-error: the graph is private.
total.node;
// @ts-expect-error: gradients are nested as the parameters are.
optimizer.step(total);

const flagged = scoped.compile(({ x, on }: { x: Tensor; on: number }) => (on ? x.mul(2) : x));
// @ts-expect-error: the function would get a Tensor for `on`, which is always truthy.
flagged.run({ x: 1, on: 0 });
const nested = scoped.compile((options: { mode: string }[]) => (options[0].mode ? total : null));
// @ts-expect-error: nor can an input be a string, however deep.
nested.run([{ mode: "a" }]);
// @ts-expect-error: nor an instance of a class.
scoped.compile((inputs: Map<string, Tensor>) => inputs.get("x")).run(new Map());
// @ts-expect-error: the inputs are missing.
append.run();
// @ts-expect-error: here too.
append.explain();
// @ts-expect-error: one of them is.
append.capture({ row: 1 });
// @ts-expect-error: outputs are Tensors.
scoped.compile(({ x }) => ({ x, count: x.size }));
// @ts-expect-error: a compiled function cannot be async.
scoped.compile(async ({ x }) => x);
// @ts-expect-error: there is nothing to compute.
scoped.evaluate({ total, label: "total" });
await scoped.compile(() => total).run();
await scoped.compile(({ x }: { x?: Tensor }) => x ?? total).run();
await scoped.compile(({ x }) => params.layers[0].weight.assign(x)).run({ x: 1 }, {});
export const evaluateAll = <T extends Record<string, Tensor>>(tensors: T) => scoped.evaluate(tensors);

const typed = await scoped.evaluate({
  floats: total.to("f16").reshape([1]),
  wide: total.to("i64"),
  mask: total.gt(0),
  top: total.topk(1),
  made: [
    tensor([1]),
    tensor(Int16Array.of(1)),
    tensor([1], { dtype: "i8" }),
    zeros([1]),
    zeros([1], { dtype: "f64" }),
  ] as const,
});
[typed.floats.data, typed.made[0].data, typed.made[3].data] satisfies Float32Array[];
[typed.wide.data, typed.made[4].data] satisfies Float64Array[];
[typed.mask.data, typed.made[1].data, typed.made[2].data] satisfies [Uint8Array, Int16Array, Int8Array];
typed.top.indices.data satisfies Int32Array;
(await scoped.compile(({ x }) => x.argmax()).run({ x: 1 })).data satisfies Int32Array;
(await scoped.evaluate(tensor(Uint32Array.of(1)))).data satisfies Int32Array;
await encode.run({ audio: Uint16Array.of(1) });
(await scoped.evaluate(scoped.variable({ shape: [1] }))).data satisfies Float32Array;
(await scoped.variable({ data: [1], shape: [1], dtype: "i32" }).read()).data satisfies Int32Array;
// @ts-expect-error: its dtype is not known.
typed.top.values.data satisfies Float32Array;
// @ts-expect-error: nor is this one's.
(await scoped.variable(features).read()).data satisfies Float32Array;
if (features.dtype === "f32") features.data satisfies Float32Array;
const stored = await (await openGguf("model.gguf")).read("weight");
if (stored.dtype === "i64") stored.data satisfies BigInt64Array;

let hidden = total.to("f32");
hidden = hidden.linear(total);
// @ts-expect-error: this one is known to be something else.
hidden = hidden.argmax();
const lookUp = scoped.compile(({ ids }: { ids: Tensor<"i32"> }) => total.getRows(ids));
lookUp.run({ ids: Int32Array.of(1) });
lookUp.run({ ids: { data: [1], shape: [1], dtype: "i32" } });
// @ts-expect-error: a plain array is f32.
lookUp.run({ ids: { data: [1], shape: [1] } });

const a = ggml_new_tensor_1d(ggml_init({}), 0, 4);
// @ts-expect-error: compat's handles are opaque, but each has a type of its own.
ggml_add(a, a, a);
