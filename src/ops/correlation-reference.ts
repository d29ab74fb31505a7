// The plain implementations of a correlation and of its kernel's gradient.
import { elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import type { Shape } from "../graph/layout.js";
import { placements, type Sliding } from "./sliding.js";

/** For each place, the element of a channel that this tap lies over; -1 in the padding. */
function elementsUnder(tap: number, shape: Shape, slide: Sliding): number[] {
  const { kernel, stride, dilation, padding } = slide;
  return placements(shape, slide).reduce(
    (outer: number[], places, axis) => {
      const extent = shape[2 + axis];
      const first = (Math.floor(tap / elementCount(kernel.slice(axis + 1))) % kernel[axis]) * dilation[axis];
      const indices = Array.from({ length: places }, (_, place) => first + place * stride[axis] - padding[axis][0]);
      return outer.flatMap((row) => indices.map((i) => (row < 0 || i < 0 || i >= extent ? -1 : row * extent + i)));
    },
    [0],
  );
}

/** Visits each weight for each batch item, with what it meets at every place and the index of its first result. */
function forEachWeight(
  x: HostView,
  outputs: number,
  slide: Sliding,
  groups: number,
  visit: (weight: number, met: Float64Array, firstResult: number) => void,
): void {
  const [values, [batch, channels], area] = [x.read(), x.shape, elementCount(x.shape.slice(2))];
  const [taps, depth, perGroup] = [elementCount(slide.kernel), channels / groups, outputs / groups];
  for (let tap = 0; tap < taps; tap++) {
    const elements = elementsUnder(tap, x.shape, slide);
    const met = new Float64Array(elements.length);
    for (let plane = 0; plane < batch * channels; plane++) {
      for (let place = 0; place < met.length; place++)
        met[place] = elements[place] < 0 ? 0 : values[plane * area + elements[place]];
      const [item, group] = [Math.floor(plane / channels), Math.floor(plane / depth) % groups];
      for (let output = group * perGroup; output < (group + 1) * perGroup; output++)
        visit((output * depth + (plane % depth)) * taps + tap, met, (item * outputs + output) * met.length);
    }
  }
}

export function correlateOnHost(out: HostView, inputs: readonly HostView[], slide: Sliding, groups: number): void {
  const [weights, bias] = inputs.slice(1).map((input) => input.read());
  const [outputs, places] = [out.shape[1], elementCount(out.shape.slice(2))];
  const sums = new Float64Array(out.size);
  forEachWeight(inputs[0], outputs, slide, groups, (weight, met, first) => {
    for (let place = 0; place < places; place++) sums[first + place] += weights[weight] * met[place];
  });
  out.write(bias ? sums.map((sum, index) => sum + bias[Math.floor(index / places) % outputs]) : sums);
}

export function kernelGradientOnHost(out: HostView, [x, y]: readonly HostView[], slide: Sliding, groups: number): void {
  const [factors, sums] = [y.read(), new Float64Array(out.size)];
  forEachWeight(x, y.shape[1], slide, groups, (weight, met, first) => {
    for (let place = 0; place < met.length; place++) sums[weight] += factors[first + place] * met[place];
  });
  out.write(sums);
}
