// ggml.h: custom ops, written in JavaScript. They run on the calling thread, so each is called once, as task 0 of 1.
import { callUserCode } from "../../api/custom-op.js";
import { GgmlError } from "../../base/errors.js";
import { HostView } from "../../graph/host-view.js";
import { denseLayout, type Shape } from "../../graph/layout.js";
import { apply, type Op } from "../../graph/node.js";
import { GGML_OP_CUSTOM, GGML_OP_MAP_CUSTOM1 } from "../constants.js";
import { typeOf } from "../core/arguments.js";
import { buildOp, denseTensor, type GgmlContext } from "../core/builder.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_free, ggml_init, ggml_new_tensor } from "../ggml/context.js";

type Task<Userdata> = [ith: number, nth: number, userdata: Userdata];
/** Receives contiguous copies of the sources, which are also in `dst.src`, and writes `dst`'s data. */
export type GgmlCustomFunction<Sources extends GgmlTensor[], Userdata> = (
  dst: GgmlTensor,
  ...rest: [...Sources, ...Task<Userdata>]
) => void;

type MapCustom<Sources extends GgmlTensor[]> = <Userdata>(
  ctx: GgmlContext,
  ...args: [...Sources, fun: GgmlCustomFunction<Sources, Userdata>, n_tasks: number, userdata: Userdata]
) => GgmlTensor;

function mapCustom<Sources extends GgmlTensor[]>(count: number, inPlace: boolean): MapCustom<Sources> {
  const name = `ggml_map_custom${count}${inPlace ? "_inplace" : ""}`;
  return (ctx, ...args) => {
    const src = args.slice(0, count) as Sources;
    const [fun, , userdata] = args.slice(count) as [GgmlCustomFunction<Sources, unknown>, number, unknown];
    const call = (dst: GgmlTensor, copies: GgmlTensor[]): void => fun(dst, ...(copies as Sources), 0, 1, userdata);
    return buildCustom(ctx, { name, op: GGML_OP_MAP_CUSTOM1 + count - 1, src, like: src[0], inPlace, fun, call });
  };
}

export const ggml_map_custom1 = mapCustom<[a: GgmlTensor]>(1, false);
export const ggml_map_custom1_inplace = mapCustom<[a: GgmlTensor]>(1, true);
export const ggml_map_custom2 = mapCustom<[a: GgmlTensor, b: GgmlTensor]>(2, false);
export const ggml_map_custom2_inplace = mapCustom<[a: GgmlTensor, b: GgmlTensor]>(2, true);
export const ggml_map_custom3 = mapCustom<[a: GgmlTensor, b: GgmlTensor, c: GgmlTensor]>(3, false);
export const ggml_map_custom3_inplace = mapCustom<[a: GgmlTensor, b: GgmlTensor, c: GgmlTensor]>(3, true);

export function ggml_custom_4d<Userdata>(
  ctx: GgmlContext,
  type: number,
  ne0: number,
  ne1: number,
  ne2: number,
  ne3: number,
  args: readonly GgmlTensor[] | null,
  n_args: number,
  fun: GgmlCustomFunction<[], Userdata>,
  _n_tasks: number,
  userdata: Userdata,
): GgmlTensor {
  const [src, like] = [args?.slice(0, n_args) ?? [], denseTensor(type, [ne0, ne1, ne2, ne3])];
  return buildCustom(ctx, {
    name: "ggml_custom_4d",
    op: GGML_OP_CUSTOM,
    src,
    like,
    inPlace: false,
    fun,
    call: (dst) => fun(dst, 0, 1, userdata),
  });
}

export function ggml_custom_inplace<Userdata>(
  ctx: GgmlContext,
  a: GgmlTensor,
  args: readonly GgmlTensor[] | null,
  n_args: number,
  fun: GgmlCustomFunction<[], Userdata>,
  _n_tasks: number,
  userdata: Userdata,
): GgmlTensor {
  const src = [a, ...(args?.slice(0, n_args) ?? [])];
  return buildCustom(ctx, {
    name: "ggml_custom_inplace",
    op: GGML_OP_CUSTOM,
    src,
    like: a,
    inPlace: true,
    fun,
    call: (dst) => fun(dst, 0, 1, userdata),
  });
}

interface CustomOp {
  readonly name: string;
  readonly op: number;
  readonly src: readonly GgmlTensor[];
  /** Supplies the result's type and shape. */
  readonly like: GgmlTensor;
  readonly inPlace: boolean;
  readonly fun: unknown;
  call(dst: GgmlTensor, src: GgmlTensor[]): void;
}

function buildCustom(ctx: GgmlContext, { name, op, src, like, inPlace, fun, call }: CustomOp): GgmlTensor {
  if (typeof fun !== "function") throw new GgmlError("ARGUMENT", `${name}: fun must be a function`);
  const { dtype, shape } = checkTensor(name, like);
  const reference: Op<undefined>["reference"] = (out, views) => {
    const scratch = ggml_init();
    try {
      const tensorFor = (view: { dtype: HostView["dtype"]; shape: Shape }): GgmlTensor =>
        ggml_new_tensor(scratch, typeOf(view.dtype), 4, view.shape.toReversed());
      const copies = views.map(tensorFor);
      for (const [i, copy] of copies.entries()) viewOfData(copy).assign(views[i]);
      const dst = inPlace ? copies[0] : tensorFor(out);
      Object.assign(dst.src, copies);
      callUserCode(() => call(dst, copies));
      out.assign(viewOfData(dst));
    } finally {
      ggml_free(scratch);
    }
  };
  const primitive: Op<undefined> = { name, kind: "opaque", infer: () => ({ dtype, shape }), reference };
  const count = src.length;
  return buildOp(ctx, {
    name,
    op,
    src,
    into: inPlace ? like : undefined,
    params: reference,
    lower: (nodes) => apply(primitive, nodes.slice(0, count)),
  });
}

function viewOfData(tensor: GgmlTensor): HostView {
  const storage = tensor.allocated("a custom op");
  return new HostView((offset, length) => storage.bytes(offset, length), tensor.dtype, denseLayout(tensor.shape));
}
