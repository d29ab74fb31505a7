// Convolutions and their weights' gradients, as tiled products that gather each patch while they stage it.
import { elementCount } from "../../dtypes/layout.js";
import { Elements } from "./accessor.js";
import { type Dispatch, inPieces, type Operand, type Setting } from "./dispatch.js";
import { tiledProduct } from "./gemm.js";
import { Shader } from "./shader.js";

export interface Geometry {
  readonly batch: number;
  readonly groups: number;
  /** In each group. */
  readonly channels: number;
  readonly outputs: number;
  /** Each of these has a number for each spatial axis. The padding is what lies before the input. */
  readonly extents: readonly number[];
  readonly places: readonly number[];
  readonly kernel: readonly number[];
  readonly stride: readonly number[];
  readonly dilation: readonly number[];
  readonly padding: readonly number[];
}

/** The images may have any strides, by PyTorch's axes. The other operands are dense. */
type Dense = Omit<Operand, "strides">;

/** The axes of both problems. A patch is a group's channels and taps, and the images' own axes follow. */
const [PART, ITEM, GROUP_AXIS, OUTPUT, PLACE, PATCH, CHANNEL] = [0, 1, 2, 3, 4, 5, 6];

function axesOf(geometry: Geometry, parts: number, images: Operand) {
  const { batch, groups, channels, outputs, extents } = geometry;
  const [places, patch] = [elementCount(geometry.places), channels * elementCount(geometry.kernel)];
  const items = batch / parts;
  const shape = [parts, items, groups, outputs, places, patch, channels, ...extents];
  const over = (operand: Dense, strides: number[]): Operand => ({
    ...operand,
    strides: shape.map((_, i) => strides[i] ?? 0),
  });
  const [itemStride, channelStride, ...spatial] = images.strides;
  const perItem = groups * outputs * places;
  return {
    shape,
    images: over(images, [
      items * itemStride,
      itemStride,
      channels * channelStride,
      0,
      0,
      0,
      channelStride,
      ...spatial,
    ]),
    asResult: (operand: Dense): Operand => over(operand, [items * perItem, perItem, outputs * places, places, 1]),
    asWeight: (operand: Dense): Operand => over(operand, [groups * outputs * patch, 0, outputs * patch, patch, 0, 1]),
    asBias: (operand: Dense): Operand => over(operand, [0, 0, outputs, 1]),
  };
}

/** Declares a function from an image's start, a place and an index in the patch to what lies there, or zero. */
function patchReader(shader: Shader, images: Elements, geometry: Geometry): string {
  const place = shader.unravel("place", geometry.places);
  const tap = shader.unravel("index", [geometry.channels, ...geometry.kernel]);
  const lines = geometry.extents.map((extent, axis) => {
    const [stride, dilation, padding] = (["stride", "dilation", "padding"] as const).map((key) =>
      shader.parameter(geometry[key][axis]),
    );
    return `let x${axis} = ${place.coordinates[axis]} * ${stride} + ${tap.coordinates[axis + 1]} * ${dilation} - ${padding};
      if (x${axis} >= ${shader.parameter(extent)}) { return 0f; }`;
  });
  const at = images.at([tap.coordinates[0], ...geometry.extents.map((_, axis) => `x${axis}`)], CHANNEL);
  const body = [place.code, tap.code, ...lines, `return ${images.load(`start + ${at}`)};`].join("\n");
  return shader.declare("underTap", () => `fn underTap(start: u32, place: u32, index: u32) -> f32 {\n${body}\n}`);
}

const grainsOf = (shape: readonly number[]): number[] => shape.map((_, axis) => Number(axis <= OUTPUT));

export function convolutionDispatches(
  geometry: Geometry,
  given: { readonly images: Operand; readonly weight: Dense; readonly bias: Dense | undefined; readonly out: Dense },
  setting: Setting,
): Dispatch[] {
  const axes = axesOf(geometry, 1, given.images);
  const operands = {
    images: axes.images,
    weight: axes.asWeight(given.weight),
    bias: given.bias && axes.asBias(given.bias),
    out: axes.asResult(given.out),
  };
  return inPieces({ shape: axes.shape, operands }, grainsOf(axes.shape), setting.target).map(({ shape, operands }) => {
    const shader = new Shader(setting);
    const [images, weight] = [operands.images, operands.weight].map((each) => new Elements(shader, each, shape));
    const bias = operands.bias && new Elements(shader, operands.bias, shape);
    const out = new Elements(shader, operands.out, shape, "write");
    const { code, coordinates } = shader.unravel("item", shape.slice(0, OUTPUT));
    const underTap = patchReader(shader, images, geometry);
    return tiledProduct(shader, {
      items: elementCount(shape.slice(0, OUTPUT)),
      setup: code,
      rows: shape[OUTPUT],
      columns: shape[PLACE],
      depth: shape[PATCH],
      left: {
        runsAlongDepth: true,
        gives: "f32",
        load: (output, index) => weight.load(weight.at([...coordinates, output, "0u", index])),
      },
      right: {
        runsAlongDepth: false,
        gives: "f32",
        load: (place, index) => `${underTap}(${images.at(coordinates)}, ${place}, ${index})`,
      },
      store(output, place, value) {
        const at = [...coordinates, output, place];
        return out.store(out.at(at), bias ? `${value} + ${bias.load(bias.at(at))}` : value);
      },
    });
  });
}

/** @param parts Divides the batch. The result has a term of the gradient for each. */
export function kernelGradientDispatches(
  geometry: Geometry,
  parts: number,
  given: { readonly images: Operand; readonly gradient: Dense; readonly out: Dense },
  setting: Setting,
): Dispatch[] {
  const axes = axesOf(geometry, parts, given.images);
  const operands = { images: axes.images, gradient: axes.asResult(given.gradient), out: axes.asWeight(given.out) };
  const pieces = inPieces({ shape: axes.shape, operands }, grainsOf(axes.shape), setting.target);
  return pieces.map(({ shape, origin, operands }) => {
    const shader = new Shader(setting);
    const [images, gradient] = [operands.images, operands.gradient].map((each) => new Elements(shader, each, shape));
    const out = new Elements(shader, operands.out, shape, "write");
    const { code, coordinates } = shader.unravel("item", [shape[PART], shape[GROUP_AXIS]]);
    const [part, group] = coordinates;
    const underTap = patchReader(shader, images, geometry);
    const places = shader.parameter(shape[PLACE]);
    const itemOf = (step: string): string[] => [part, `(${step}) / ${places}`, group];
    return tiledProduct(shader, {
      items: shape[PART] * shape[GROUP_AXIS],
      setup: code,
      rows: shape[OUTPUT],
      columns: shape[PATCH],
      depth: shape[ITEM] * shape[PLACE],
      left: {
        runsAlongDepth: true,
        gives: "f32",
        load: (output, step) => gradient.load(gradient.at([...itemOf(step), output, `(${step}) % ${places}`])),
      },
      right: {
        runsAlongDepth: true,
        gives: "f32",
        load: (index, step) => `${underTap}(${images.at(itemOf(step))}, (${step}) % ${places}, ${index})`,
      },
      store(output, index, value) {
        const at = out.at([part, "0u", group, output, "0u", index]);
        return out.store(at, origin[ITEM] === 0 ? value : `${out.load(at)} + ${value}`);
      },
    });
  });
}
