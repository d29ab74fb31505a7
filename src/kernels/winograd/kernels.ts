// The kernels of a Winograd convolution: the input transform, and a second kernel that fuses the weight transform, the
// GEMMs and the output transform. plan.ts has the algorithm.
//
// Images pass through a patch: a rectangle of the image at the start of scratch memory, in a channel-blocked layout
// (NCHWc) with one vector of adjacent channels at each element.
import { elementAt, lengthsOf, tapCount } from "../conv/problem.js";
import { clear } from "../conv/staging.js";
import { type Address, at, type Emitter, type Floats, type Ints, type Word } from "../language/emitter.js";
import { type Induction, induction, nestCall, pointerLoop, stridedPointers, times } from "../loops.js";
import { reduceLanes } from "../math.js";
import { boxSize, type Call, offsetBy, type Range } from "../task.js";
import { inputRanges, outputRanges, type WinogradConfig, type WinogradLayout } from "./layout.js";
import { type AxisTransform, transform2d } from "./transform.js";

/** Prefetch distances, in bytes. */
const WEIGHTS_AHEAD = 1024;
const INPUTS_AHEAD = 256;
const IMAGE_AHEAD = 256;

/** Transforms every input tile of a box, through one patch for each batch item and vector of channels. */
export function inputCalls(config: WinogradConfig, layout: WinogradLayout): Call[] {
  const { box, inputs, inputStep, absMax, absMaxStep } = layout;
  const { target, axes, transforms, points, inChannels, x } = config;
  const { lanes } = target;
  const vectorBytes = 4 * lanes;
  const [items, tileRows, tileColumns] = box;
  const patch = inputRanges(config, box);
  const clipped = patch.map(({ start, length }, i) => ({
    start: Math.max(0, start),
    length: Math.min(axes[i + 1].inputSize, start + length) - Math.max(0, start),
  }));
  const copy = patchCopy(lanes, lengthsOf(clipped), [x.channelStride, ...x.strides.slice(1)], patch[1].length);
  const [top, left] = clipped.map(({ start }, i) => start - patch[i].start);
  const [rowStride, columnStride] = transforms.map(({ outputTile }, i) => outputTile * axes[i + 1].stride);
  const { patchRowStep } = copy.values;
  const itemTiles = tileRows.length * tileColumns.length;

  const call = nestCall({
    key: `winograd inputs ${config.key} by ${copy.width}`,
    pointers: [
      elementAt(x, 0, [items.start, clipped[0].start, clipped[1].start]),
      top * patchRowStep + left * vectorBytes,
      inputs,
      absMax,
    ],
    loops: [
      { count: inChannels / lanes, steps: [vectorBytes * x.channelStride, 0, points * inputStep, 0] },
      { count: items.length, steps: [4 * x.strides[0], 0, itemTiles * vectorBytes, absMaxStep] },
    ],
    values: {
      tileRows: tileRows.length,
      tileColumns: tileColumns.length,
      tileRowStep: rowStride * patchRowStep,
      inputStep,
      ...copy.values,
    },
    body(k, [image, inside, first, itemAbsMax], value) {
      loadPatch(k, copy, [image, inside], itemAbsMax, value);
      const tile = k.word.of(first);
      pointerLoop(k, value("tileRows"), [[k.scratch, () => value("tileRowStep")]], ([tileRow]) =>
        pointerLoop(k, value("tileColumns"), [[tileRow, columnStride * vectorBytes]], ([corner]) => {
          const rows = stridedPointers(k, corner, value("patchRowStep"), transforms[0].inputTile);
          const point = k.word.of(tile);
          const load = (row: number, column: number): Floats => k.f32.load("f32", at(rows[row], column * vectorBytes));
          transform2d(k, [transforms[0].input, transforms[1].input], load, (vector) => {
            k.f32.store("f32", at(point), vector);
            k.word.advance(point, value("inputStep"));
          });
          k.word.advance(tile, vectorBytes);
        }),
      );
    },
  });
  return [clear(0, inputs), clear(absMax, layout.end - absMax), call, clearPaddingTiles(config, layout)];
}

/** Zeroes the last group's padding tiles. Their results are unused, but stale subnormals are very slow to multiply. */
function clearPaddingTiles({ target, inChannels, points }: WinogradConfig, layout: WinogradLayout): Call {
  const vectorBytes = 4 * target.lanes;
  const tiles = boxSize(layout.box);
  return nestCall({
    key: "winograd padding tiles",
    pointers: [layout.inputs + tiles * vectorBytes],
    loops: [
      { count: layout.groups * layout.height - tiles, steps: [vectorBytes] },
      { count: (inChannels / target.lanes) * points, steps: [layout.inputStep] },
    ],
    values: {},
    body: (k, [point]) => k.f32.store("f32", at(point), k.f32.of(0)),
  });
}

type Args = (name: keyof ReturnType<typeof outputValues>) => Word;

/** For each group of output channels: the weight transform, the GEMMs and the output transform. */
export function outputCall(config: WinogradConfig, layout: WinogradLayout, outChannels: Range): Call {
  const { target, transforms, inChannels, width, bias, y } = config;
  const { box, height } = layout;
  const positions = outputRanges(config, box);
  const patchColumns = box[2].length * transforms[1].outputTile;
  const copy = patchCopy(target.lanes, lengthsOf(positions), [y.channelStride, y.strides[1], 1], patchColumns);
  const rowBytes = 4 * inChannels * tapCount(config);
  const groupChannels = width * target.lanes;
  const steps = [groupChannels * rowBytes, 4 * groupChannels * y.channelStride, ...(bias ? [4 * groupChannels] : [])];
  return nestCall({
    key: `winograd outputs ${config.key} ${height}x${width} by ${copy.width}${bias ? " onto bias" : ""}`,
    pointers: [
      offsetBy(config.weights, outChannels.start * rowBytes),
      elementAt(y, outChannels.start, [box[0].start, ...positions.map(({ start }) => start)]),
      ...(bias ? [offsetBy(bias, 4 * outChannels.start)] : []),
    ],
    loops: [{ count: outChannels.length / groupChannels, steps }],
    values: outputValues(config, layout, copy, rowBytes),
    body(k, [panels, ...results], value) {
      const taps = k.word.of(panels);
      const done = k.word.of(0);
      pointerLoop(k, value("blocks"), [[inScratch(k, value("inputs")), () => value("blockStep")]], ([block]) => {
        transformWeights(k, config, taps, value);
        pointGemms(k, config, height, block, done, value);
        k.word.advance(done, 1);
      });
      transformOutputs(k, config, copy, results, value);
    },
  });
}

function outputValues(config: WinogradConfig, layout: WinogradLayout, copy: PatchCopy, rowBytes: number) {
  const { points, inChannels, blockChannels, y } = config;
  const { lanes } = config.target;
  const { box, groups, inputs, inputStep, weights, weightStep, sums, sumStep } = layout;
  const [items, tileRows, tileColumns] = lengthsOf(box);
  return {
    blocks: inChannels / blockChannels,
    blockChannels,
    channelVectors: blockChannels / lanes,
    groups,
    items,
    tileRows,
    tileColumns,
    inputs,
    inputStep,
    weights,
    weightStep,
    sums,
    sumStep,
    panelStep: lanes * rowBytes,
    blockStep: (blockChannels / lanes) * points * inputStep,
    channelVectorStep: points * inputStep,
    itemStep: 4 * y.strides[0],
    vectorStep: 4 * lanes * y.channelStride,
    ...copy.values,
  };
}

const inScratch = (k: Emitter, offset: Word): Word => k.word.add(offset, k.scratch);

/** Transforms one block of input channels, and advances `taps` past it. */
function transformWeights(k: Emitter, config: WinogradConfig, taps: Word, value: Args): void {
  const { transforms, width } = config;
  const vectorBytes = 4 * k.target.lanes;
  const channelBytes = tapCount(config) * vectorBytes;
  pointerLoop(k, value("blockChannels"), [[inScratch(k, value("weights")), width * vectorBytes]], ([channel]) => {
    const step = value("weightStep");
    const pointers = [induction(taps, () => value("panelStep")), induction(channel, vectorBytes)];
    pointerLoop(k, width, pointers, ([panel, first]) => {
      k.prefetch(at(panel, WEIGHTS_AHEAD), channelBytes);
      const point = k.word.of(first);
      const across = transforms[1].filter[0].length;
      const vectors = times(tapCount(config), (tap) => k.f32.load("f32", at(panel, tap * vectorBytes)));
      const load = (row: number, column: number): Floats => vectors[row * across + column];
      transform2d(k, [transforms[0].filter, transforms[1].filter], load, (vector) => {
        k.f32.store("f32", at(point), vector);
        k.word.advance(point, step);
      });
    });
    k.word.advance(taps, channelBytes);
  });
}

/** One GEMM for each point, over one block of input channels. It accumulates onto the `done` earlier blocks. */
function pointGemms(k: Emitter, config: WinogradConfig, height: number, block: Word, done: Word, value: Args): void {
  const [down, across] = config.transforms;
  const tileBytes = height * 4 * k.target.lanes;
  const [inputs, sums] = [k.word.of(block), inScratch(k, value("sums"))];
  const filterRow = (point: Word, { filter }: AxisTransform): Word => k.word.min(point, filter.length - 1);
  pointerLoop(k, down.points, [[k.word.of(0), 1]], ([row]) =>
    pointerLoop(k, across.points, [[k.word.of(0), 1]], ([column]) => {
      const point = k.word.add(k.word.mul(filterRow(row, down), across.filter.length), filterRow(column, across));
      const weights = k.word.add(k.word.mul(point, value("weightStep")), inScratch(k, value("weights")));
      const pointers = [induction(inputs, tileBytes), induction(sums, tileBytes * config.width)];
      pointerLoop(k, value("groups"), pointers, ([tiles, out]) => {
        const products = microkernel(k, height, config.width, [tiles, weights], value);
        const store = (adding: boolean) => (): void => {
          for (const [i, sum] of products.entries()) {
            const address = at(out, 4 * k.target.lanes * i);
            k.f32.store("f32", address, adding ? k.f32.add(sum, k.f32.load("f32", address)) : sum);
          }
        };
        k.when([done, "ne", 0], store(true), store(false));
      });
      k.word.advance(inputs, value("inputStep"));
      k.word.advance(sums, value("sumStep"));
    }),
  );
}

/** A sum of outer products: for each input channel, broadcast inputs times vectors of output channels. */
function microkernel(k: Emitter, height: number, width: number, starts: Word[], value: Args): Floats[] {
  const { lanes } = k.target;
  const vectorBytes = 4 * lanes;
  const sums = times(height, () => times(width, () => k.f32.of(0)));
  const addChannelVector = ([tiles, weights]: Word[]): void => {
    const nextVector = k.target.tuning.aggressivePrefetch && k.word.add(tiles, value("channelVectorStep"));
    if (!nextVector) k.prefetch(at(tiles, INPUTS_AHEAD), height * vectorBytes);
    for (let channel = 0; channel < lanes; channel++) {
      if (channel > 0) k.schedulingBarrier(sums.flat());
      for (let tile = channel; nextVector && tile < height; tile += lanes)
        k.prefetch(at(nextVector, tile * vectorBytes));
      const factors = times(width, (i) => k.f32.load("f32", at(weights, (channel * width + i) * vectorBytes)));
      for (const [tile, tileSums] of sums.entries()) {
        const point = k.f32.broadcast("f32", at(tiles, tile * vectorBytes + 4 * channel));
        for (const [i, sum] of tileSums.entries()) k.set(sum, k.f32.mulAdd(point, factors[i], sum));
      }
    }
  };
  const pointers: Induction[] = [
    [starts[0], () => value("channelVectorStep")],
    [starts[1], lanes * width * vectorBytes],
  ];
  pointerLoop(k, value("channelVectors"), pointers, addChannelVector, { hot: true });
  return sums.flat();
}

/** The output transform and the bias, through one patch for each batch item and vector of output channels. */
function transformOutputs(k: Emitter, config: WinogradConfig, copy: PatchCopy, [y, biases]: Word[], value: Args): void {
  const { transforms, width } = config;
  const vectorBytes = 4 * k.target.lanes;
  const [down, across] = transforms;
  const pointers = [induction(inScratch(k, value("sums")), vectorBytes), induction(y, () => value("vectorStep"))];
  if (biases) pointers.push([biases, vectorBytes]);
  pointerLoop(k, width, pointers, ([first, images, bias]) => {
    const tile = k.word.of(first);
    const storeTile = ([corner]: Word[]): void => {
      const step = value("sumStep");
      // There are too many sums for the registers, so each output row reloads them from L1.
      const rows = stridedPointers(k, tile, k.word.mul(step, across.points), down.points);
      const load = (row: number, column: number): Floats =>
        k.f32.load("f32", at(column === 0 ? rows[row] : k.word.add(k.word.mul(step, column), rows[row])));
      const line = k.word.of(corner);
      transform2d(k, [down.output, across.output], load, (sum, _, column) => {
        k.f32.store("f32", at(line, column * vectorBytes), bias ? k.f32.add(sum, k.f32.load("f32", at(bias))) : sum);
        if (column === across.outputTile - 1) k.word.advance(line, value("patchRowStep"));
      });
      k.word.advance(tile, width * vectorBytes);
    };
    pointerLoop(k, value("items"), [[images, () => value("itemStep")]], ([image]) => {
      const tileRowStep = (): Word => k.word.mul(value("patchRowStep"), down.outputTile);
      pointerLoop(k, value("tileRows"), [[k.scratch, tileRowStep]], ([tileRow]) =>
        pointerLoop(k, value("tileColumns"), [[tileRow, across.outputTile * vectorBytes]], storeTile),
      );
      storePatch(k, copy, [image, k.scratch], value);
    });
  });
}

/** The run-time arguments of a copy between an image and a patch. Steps are in bytes. */
type CopyValue = "rows" | "columns" | "squares" | "channelStep" | "rowStep" | "columnStep" | "patchRowStep";

interface PatchCopy {
  /** How many elements of a row are transposed at once, or 0 if the image's rows are not contiguous. */
  readonly width: number;
  readonly values: Readonly<Record<CopyValue, number>>;
}

/** Strides count elements, and are those of the image's channels, rows and columns. */
function patchCopy(lanes: number, [rows, columns]: number[], strides: number[], patchColumns: number): PatchCopy {
  const [channelStep, rowStep, columnStep] = strides.map((stride) => 4 * stride);
  const width = columnStep === 4 ? Math.min(lanes, columns) : 0;
  const [squares, patchRowStep] = [Math.ceil(columns / lanes), 4 * lanes * patchColumns];
  return { width, values: { rows, columns, squares, channelStep, rowStep, columnStep, patchRowStep } };
}

type CopyArgs = (name: CopyValue) => Word;

function forEachRow(k: Emitter, [image, patch]: Word[], value: CopyArgs, body: (row: Word[]) => void): void {
  const pointers = [induction(image, () => value("rowStep")), induction(patch, () => value("patchRowStep"))];
  pointerLoop(k, value("rows"), pointers, body);
}

/** The last square of a row overlaps the one before it, so that only short rows need partial vectors. */
function forEachSquare(k: Emitter, width: number, starts: Word[], value: CopyArgs, body: (at: Word[]) => void): void {
  const { lanes } = k.target;
  forEachRow(k, starts, value, ([image, patch]) =>
    pointerLoop(k, value("squares"), [[k.word.of(0), lanes]], ([next]) => {
      const column = k.word.min(next, k.word.sub(value("columns"), width));
      body([k.word.add(k.word.mul(column, 4), image), k.word.add(k.word.mul(column, 4 * lanes), patch)]);
    }),
  );
}

/** Also updates `absMax`, which has an integer for each element of the patch. As integers, NaNs are the largest. */
function loadPatch(k: Emitter, { width }: PatchCopy, starts: Word[], absMax: Word, value: CopyArgs): void {
  const { lanes } = k.target;
  const magnitude = (vector: Floats): Ints => k.i32.bitsOf(k.f32.abs(vector));
  const absMaxAt = (patch: Word): Address =>
    at(k.word.add(k.word.shiftRight(k.word.sub(patch, k.scratch), Math.log2(lanes)), absMax));
  if (width === 0) {
    forEachRow(k, starts, value, ([imageRow, patchRow]) => {
      const pointers = [induction(imageRow, value("columnStep")), induction(patchRow, 4 * lanes)];
      pointerLoop(k, value("columns"), pointers, ([image, patch]) => {
        const channels = k.f32.load("f32", at(image), { stride: value("channelStep") });
        k.f32.store("f32", at(patch), channels);
        const address = absMaxAt(patch);
        const largest = reduceLanes(k, magnitude(channels), k.i32.max);
        k.i32.store("i32", address, k.i32.max(largest, k.i32.broadcast("i32", address)), { lanes: 1 });
      });
    });
    return;
  }
  forEachSquare(k, width, starts, value, ([image, patch]) => {
    const channelStep = value("channelStep");
    const channels = times(lanes, () => {
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(image, IMAGE_AHEAD));
      const elements = k.f32.load("f32", at(image), { lanes: width });
      k.word.advance(image, channelStep);
      return elements;
    });
    const address = absMaxAt(patch);
    const largest = channels.reduce((max, channel) => k.i32.max(max, magnitude(channel)), k.i32.of(0));
    k.i32.store("i32", address, k.i32.max(largest, k.i32.load("i32", address)));
    for (const [i, vector] of k.f32.transpose(channels).slice(0, width).entries())
      k.f32.store("f32", at(patch, 4 * lanes * i), vector);
  });
}

/** The image's rows must be dense. */
function storePatch(k: Emitter, { width }: PatchCopy, starts: [image: Word, patch: Word], value: CopyArgs): void {
  const { lanes } = k.target;
  forEachSquare(k, width, starts, value, ([image, patch]) => {
    const channelStep = value("channelStep");
    const elements = times(lanes, (i) => (i < width ? k.f32.load("f32", at(patch, 4 * lanes * i)) : k.f32.of(0)));
    for (const channel of k.f32.transpose(elements)) {
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(image, IMAGE_AHEAD));
      k.f32.store("f32", at(image), channel, { lanes: width });
      k.word.advance(image, channelStep);
    }
  });
}
