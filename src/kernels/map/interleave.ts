// Interleaves several independent vectors through the same code, one instruction of each in turn, to hide latency. The
// out-of-order window is too short to overlap long dependency chains such as `exp` when they come one after another.
import {
  type Arithmetic,
  at,
  type Emitter,
  type Floats,
  type FloatsLike,
  type Ints,
  type Vector,
} from "../language/emitter.js";
import { reduceLanes } from "../math.js";
import { opsFor } from "./elementwise.js";

type Bundle = Vector & { readonly members: readonly Vector[] };

const isBundle = (value: unknown): value is Bundle => typeof value === "object" && value !== null && "members" in value;

/** Bundles vectors into one value for an `interleaved` emitter. */
export function bundleOf(members: readonly Vector[]): Vector {
  const bundle = { kind: members[0].kind, id: members[0].id, members } as Bundle;
  return members.length === 1 ? members[0] : bundle;
}

/** A value that is not a bundle serves every member. */
export function memberOf<T>(value: T, index: number): T {
  return isBundle(value) ? (value.members[index] as T) : value;
}

function liftToBundles<Ops extends object>(ops: Ops): Ops {
  const lifted = Object.entries(ops).map(([name, op]: [string, (...args: unknown[]) => Vector]) => [
    name,
    (...args: unknown[]): Vector => {
      const members = args.find(isBundle)?.members.map((_, index) => op(...args.map((arg) => memberOf(arg, index))));
      return members ? bundleOf(members) : op(...args);
    },
  ]);
  return Object.fromEntries(lifted);
}

const membersOf = <V extends Vector>(value: V): readonly V[] => (isBundle(value) ? (value.members as V[]) : [value]);

/** One branch serves the whole bundle. The language moves a lane to a word only through scratch memory. */
function fixUpIfAny<Values extends Vector[]>(k: Emitter, mask: Ints, usual: Values, fixUp: () => Values): Values {
  const registers = usual.map((value) => membersOf(value).map((member) => opsFor(k, member).of(member)));
  const either = (a: Ints, b: Ints): Ints => k.i32.or(a, b);
  // In an epilogue, the scratch memory holds the anchor's data.
  const saved = k.word.load(at(k.scratch));
  k.i32.store("i32", at(k.scratch), reduceLanes(k, membersOf(mask).reduce(either), either), { lanes: 1 });
  const isAnySet = k.word.load(at(k.scratch));
  k.word.store(at(k.scratch), saved);
  k.when([isAnySet, "ne", 0], () => {
    for (const [i, value] of fixUp().entries()) {
      for (const [j, register] of registers[i].entries()) k.set(register, memberOf(value, j));
    }
  });
  return registers.map(bundleOf) as Values;
}

/** An emitter whose arithmetic takes bundles as well as vectors. */
export function interleaved(k: Emitter): Emitter & Arithmetic {
  const f32 = liftToBundles(k.f32);
  // Loads a constant once per bundle. Otherwise a polynomial is bound by loading each coefficient for each member.
  const mulAdd = (...operands: [FloatsLike, FloatsLike, FloatsLike]): Floats => {
    const isShared = operands.some(isBundle);
    const [a, b, c] = operands.map((each) => (isShared && typeof each === "number" ? k.f32.of(each) : each));
    return f32.mulAdd(a, b, c);
  };
  return {
    ...k,
    f32: { ...f32, mulAdd },
    i32: liftToBundles(k.i32),
    fixUpIfAny: (mask, usual, fixUp) => fixUpIfAny(k, mask, usual, fixUp),
  };
}
