// Interleaves several independent vectors through the same code, one instruction of each in turn, to hide latency. The
// out-of-order window is too short to overlap long dependency chains such as `exp` when they come one after another.
//
// A vector of `target.lanes` 64-bit elements takes two registers, which are adjacent members of a bundle.
import type {
  Arithmetic,
  Arithmetic64,
  Doubles,
  Emitter,
  Ints,
  Longs,
  Vector,
  Vector64,
  Word,
} from "../language/emitter.js";
import { at } from "../language/emitter.js";
import { reduceLanes } from "../math.js";

export type AnyVector = Vector | Vector64;

/** An emitter whose arithmetic, and `set`, take bundles as well as vectors. */
export type Interleaved = Emitter & Required<Arithmetic> & Arithmetic64;

type Bundle = AnyVector & { readonly members: readonly AnyVector[] };

const isBundle = (value: unknown): value is Bundle => typeof value === "object" && value !== null && "members" in value;

/** A value's registers. */
export const membersOf = <V extends AnyVector>(value: V): readonly V[] =>
  isBundle(value) ? (value.members as V[]) : [value];

/** Bundles vectors into one value for an `interleaved` emitter. */
export function bundleOf<V extends AnyVector>(vectors: readonly V[]): V {
  if (vectors.length === 1) return vectors[0];
  const members = vectors.some(isBundle) ? vectors.flatMap(membersOf) : vectors;
  return { ...members[0], members };
}

/** A value with fewer members repeats, so that one vector's worth serves a whole bundle. */
function registerOf<T>(value: T, index: number): T {
  return isBundle(value) ? (value.members[index % value.members.length] as T) : value;
}

/** The part of a bundle that belongs to its `index`th vector. */
export function memberOf<V extends AnyVector>(value: V, index: number): V {
  if (value.kind === "floats" || value.kind === "ints") return registerOf(value, index);
  return bundleOf([registerOf(value, 2 * index), registerOf(value, 2 * index + 1)]);
}

/** Converts from 32-bit lanes to 64-bit ones. */
export function splitHalves<From extends Vector, To extends Vector64>(
  value: From,
  widen: (a: From, half: number) => To,
): To {
  return bundleOf(membersOf(value).flatMap((member) => [widen(member, 0), widen(member, 1)]));
}

/** Converts from 64-bit lanes to 32-bit ones. */
export function joinHalves<From extends Vector64, To extends Vector>(
  value: From,
  narrow: (low: From, high: From) => To,
): To {
  const members = membersOf(value);
  return bundleOf(Array.from({ length: members.length / 2 }, (_, i) => narrow(members[2 * i], members[2 * i + 1])));
}

function liftToBundles<Ops extends object>(ops: Ops): Ops {
  const lifted = Object.entries(ops).map(([name, op]: [string, (...args: unknown[]) => AnyVector]) => [
    name,
    (...args: unknown[]): AnyVector => {
      const length = args.reduce((most: number, arg) => (isBundle(arg) ? Math.max(most, arg.members.length) : most), 0);
      if (length === 0) return op(...args);
      return bundleOf(Array.from({ length }, (_, index) => op(...args.map((arg) => registerOf(arg, index)))));
    },
  ]);
  return Object.fromEntries(lifted);
}

interface MulAdd<V> {
  of(value: number): V;
  mulAdd(a: V | number, b: V | number, c: V | number): V;
}

/** Loads a constant once per bundle. Otherwise a polynomial is bound by loading each coefficient for each member. */
function liftFloats<V, Ops extends MulAdd<V>>(ops: Ops & MulAdd<V>): Ops {
  const lifted = liftToBundles(ops);
  const mulAdd: MulAdd<V>["mulAdd"] = (...operands) => {
    const isShared = operands.some(isBundle);
    const [a, b, c] = operands.map((each) => (isShared && typeof each === "number" ? ops.of(each) : each));
    return lifted.mulAdd(a, b, c);
  };
  return { ...lifted, mulAdd };
}

/** Combines every 32-bit lane of a bundle. The language moves a lane to a word only through scratch memory. */
function toWord(k: Emitter, value: Ints | Longs, combine: (a: Ints, b: Ints) => Ints): Word {
  const registers = membersOf(value).map(({ id }): Ints => ({ kind: "ints", id }));
  // In an epilogue, the scratch memory holds the anchor's data.
  const saved = k.word.load(at(k.scratch));
  k.i32.store(
    "i32",
    at(k.scratch),
    reduceLanes(
      k,
      registers.reduce((a, b) => combine(a, b)),
      combine,
    ),
    { lanes: 1 },
  );
  const word = k.word.load(at(k.scratch));
  k.word.store(at(k.scratch), saved);
  return word;
}

export function interleaved(k: Emitter): Interleaved {
  const ops = {
    floats: liftFloats(k.f32),
    ints: liftToBundles(k.i32),
    doubles: liftFloats(k.f64),
    longs: liftToBundles(k.i64),
  };
  const copyOf = <V extends AnyVector>(value: V): V => (ops[value.kind].of as (a: AnyVector) => AnyVector)(value) as V;
  const set: Emitter["set"] = (register, value) => {
    if (!isBundle(register)) k.set(register, value);
    else for (const [i, member] of register.members.entries()) k.set(member, registerOf(value, i) as AnyVector);
  };
  return {
    ...k,
    f32: ops.floats,
    i32: ops.ints,
    f64: ops.doubles,
    i64: ops.longs,
    set,
    // One branch, or one loop, serves the whole bundle.
    fixUpIfAny<Values extends AnyVector[]>(mask: Ints | Longs, usual: Values, fixUp: () => Values): Values {
      const registers = usual.map(copyOf) as Values;
      k.when([toWord(k, mask, k.i32.or), "ne", 0], () => {
        for (const [i, value] of fixUp().entries()) set(registers[i], value);
      });
      return registers;
    },
    iterate(counts: Longs, initial: Doubles, step: (value: Doubles) => Doubles): Doubles {
      const value = bundleOf(membersOf(counts).map((_, i) => k.f64.of(registerOf(initial, i))));
      k.repeat(toWord(k, counts, k.i32.max), () => set(value, step(value)));
      return value;
    },
  };
}
