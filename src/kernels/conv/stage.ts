import { roundUp } from "../../base/math.js";
import { CACHE_LINE } from "../language/emitter.js";
import type { Call, Range } from "../task.js";
import { clear, copyBox, markBox, type Placed, writeTapTable } from "./moves.js";
import { layPlanes, type Planes } from "./planes.js";
import {
  acrossGroups,
  type Box,
  elementAt,
  type Geometry,
  type Images,
  lengthsOf,
  offsetOf,
  type Share,
  tapCount,
} from "./problem.js";

/** Where things lie in scratch memory for one box, in bytes. The table of taps comes first. */
export interface Layout {
  readonly box: Box;
  /** Equal for boxes that lie alike in scratch memory, with their zeros in the same places. */
  readonly pattern: string;
  readonly planes: Planes;
  readonly inputs: number;
  /** From one group's planes to the next's. */
  readonly groupStep: number;
  /** A row for each output channel, with its places spaced as in a plane. */
  readonly rows: number;
  readonly rowStep: number;
  /** For a gradient: one more such row, a mask of the places. */
  readonly mask: number;
  /** For a gradient: a word that a kernel may use as it likes. */
  readonly spare: number;
}

export const startsOf = (box: Box): number[] => box.map(({ start }) => start);

/** The calls of one task, which moves box after box through its scratch memory. */
export class Stage {
  readonly calls: Call[] = [];
  scratchBytes = 0;
  readonly #lanes: number;
  readonly #geometry: Geometry;
  /** Describes where the zeros are. Boxes that are alike overwrite the same elements, and leave the rest. */
  #pattern = "";

  constructor(lanes: number, geometry: Geometry) {
    this.#lanes = lanes;
    this.#geometry = geometry;
  }

  /** Makes room for the share. Only what `load` writes will not be zero; for a gradient, the same for `loadRows`. */
  begin(box: Box, { groups, channels, outputs }: Share, forGradient: boolean): Layout {
    const planes = layPlanes(this.#geometry.axes, box);
    const channelStep = 4 * planes.phases.length * planes.planeStride;
    const groupStep = channels.length * channelStep;
    const inputs = roundUp(4 * channels.length * tapCount(this.#geometry), CACHE_LINE);
    // The last vector of places may reach past the last plane.
    const rows = inputs + groups.length * groupStep + CACHE_LINE;
    const rowStep = roundUp(4 * planes.span, 2 * CACHE_LINE) + CACHE_LINE;
    const mask = rows + groups.length * outputs.length * rowStep;
    const spare = mask + rowStep;
    const end = forGradient ? spare + CACHE_LINE : mask;
    this.scratchBytes = Math.max(this.scratchBytes, end);

    const filled = planes.phases.map((plane) => plane.map(({ start, length }) => `${start}+${length}`));
    const pattern = `${channels.length} ${rows} ${end} ${lengthsOf(box)} ${filled}`;
    if (pattern !== this.#pattern) {
      const taps = planes.taps().map((tap) => 4 * tap);
      this.calls.push(
        writeTapTable(taps, channels.length, channelStep),
        clear(inputs, (forGradient ? end : rows) - inputs),
      );
      if (forGradient) this.calls.push(markBox(this.#lanes, lengthsOf(box), { place: mask, strides: planes.strides }));
      this.#pattern = pattern;
    }
    return { box, pattern, planes, inputs, groupStep, rows, rowStep, mask, spare };
  }

  load({ planes, inputs }: Layout, x: Images, share: Share): void {
    const channels = acrossGroups(share.groups, share.channels, this.#geometry.channels);
    const { phases, strides, planeStride } = planes;
    const steps = this.#geometry.axes.map(({ stride }, axis) => stride * x.strides[axis]);
    for (const [index, plane] of phases.entries()) {
      if (lengthsOf(plane).includes(0)) continue;
      const sources = plane.map(({ source }) => source);
      const from = { place: elementAt(x, channels.start, sources), strides: [x.channelStride, ...steps] };
      const to = {
        place: inputs + 4 * (index * planeStride + offsetOf(startsOf(plane), strides)),
        strides: [phases.length * planeStride, ...strides],
      };
      this.calls.push(copyBox(this.#lanes, [channels.length, ...lengthsOf(plane)], from, to));
    }
  }

  loadRows(layout: Layout, y: Images, outputs: Range): void {
    const extents = [outputs.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, inImages(layout, y, outputs), inRows(layout)));
  }

  storeRows(layout: Layout, y: Images, outputs: Range): void {
    const extents = [outputs.length, ...lengthsOf(layout.box)];
    this.calls.push(copyBox(this.#lanes, extents, inRows(layout), inImages(layout, y, outputs)));
  }
}

export function inImages({ box }: Layout, y: Images, outputs: Range): Placed {
  return { place: elementAt(y, outputs.start, startsOf(box)), strides: [y.channelStride, ...y.strides] };
}

export function inRows({ rows, rowStep, planes }: Layout): Placed {
  return { place: rows, strides: [rowStep / 4, ...planes.strides] };
}
