// The f64 arithmetic that the searching encoders share, with one block in each lane.
import type { Doubles, Emitter, Floats, Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { bundleOf, type Interleaved, interleaved, joinHalves, membersOf, splitHalves } from "../map/interleave.js";
import type { LaneBlocks } from "./blocks.js";

/** Every `Doubles` here is a bundle of two registers, with as many lanes as a vector of floats. It takes two slots. */
export class LaneDoubles {
  readonly k: Interleaved;
  protected readonly blocks: LaneBlocks;

  constructor(k: Emitter, blocks: LaneBlocks) {
    this.k = interleaved(k);
    this.blocks = blocks;
  }

  widen(x: Floats): Doubles {
    return splitHalves(x, this.k.f64.fromFloats);
  }

  narrow(x: Doubles): Floats {
    return joinHalves(x, this.k.f64.toFloats);
  }

  constant(value: number): Doubles {
    return bundleOf(times(2, () => this.k.f64.of(value)));
  }

  /** Narrows to f32 by rounding to odd, after which rounding to f16 gives what one rounding would. */
  roundToOdd(x: Doubles): Floats {
    const { f32, f64, i32, i64 } = this.k;
    const nearest = this.narrow(x);
    const widened = this.widen(nearest);
    const isAbove = joinHalves(f64.compare(f64.abs(widened), "gt", f64.abs(x)), i64.toInts);
    const isInexact = joinHalves(f64.compare(widened, "ne", x), i64.toInts);
    return f32.fromBits(i32.or(i32.add(i32.bitsOf(nearest), isAbove), i32.and(isInexact, 1)));
  }

  loadDoubles(slot: number, base: Word): Doubles {
    return bundleOf(times(2, (half) => this.k.f64.load("f64", this.blocks.slot(slot + half, base))));
  }

  storeDoubles(slot: number, base: Word, x: Doubles): void {
    for (const [half, part] of membersOf(x).entries())
      this.k.f64.store("f64", this.blocks.slot(slot + half, base), part);
  }

  /** A running argmin. `update` takes a trial's fields if its error is less, which a NaN never is. */
  argMin(
    initial: readonly Doubles[],
    initialError: number,
  ): { best: Doubles[]; update(error: Doubles, ...trial: Doubles[]): void } {
    const { k } = this;
    const registers = [this.constant(initialError), ...initial.map((field) => k.f64.of(field))];
    const update = (...trial: Doubles[]): void => {
      const wins = k.f64.compare(trial[0], "lt", registers[0]);
      for (const [i, register] of registers.entries()) k.set(register, k.f64.select(wins, trial[i], register));
    };
    return { best: registers.slice(1), update };
  }

  floorScale(scale: Doubles, d: Doubles, low: number, high: number): Doubles {
    const { f64 } = this.k;
    const floor = f64.round(f64.div(scale, d), "down");
    return f64.select(f64.compare(d, "eq", 0), 0, f64.min(f64.max(floor, low), high - 1));
  }
}
