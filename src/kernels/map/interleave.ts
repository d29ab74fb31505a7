/**
 * Several vectors that go through the same code abreast, an instruction of each in turn. A processor looks only so far
 * ahead, so long chains such as `exp` overlap poorly when they come one after another.
 */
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
import { opsFor } from "./scalars.js";

type Rank = Vector & { readonly members: readonly Vector[] };

const isRank = (value: unknown): value is Rank => typeof value === "object" && value !== null && "members" in value;

/** One value for the arithmetic of an `interleaved` emitter. */
export function bundleOf(members: readonly Vector[]): Vector {
  const rank = { kind: members[0].kind, id: members[0].id, members } as Rank;
  return members.length === 1 ? members[0] : rank;
}

/** Anything but a rank serves all members. */
export function memberOf<T>(value: T, index: number): T {
  return isRank(value) ? (value.members[index] as T) : value;
}

function overMembers<Ops extends object>(ops: Ops): Ops {
  const lifted = Object.entries(ops).map(([name, op]: [string, (...args: unknown[]) => Vector]) => [
    name,
    (...args: unknown[]): Vector => {
      const members = args.find(isRank)?.members.map((_, index) => op(...args.map((arg) => memberOf(arg, index))));
      return members ? bundleOf(members) : op(...args);
    },
  ]);
  return Object.fromEntries(lifted);
}

const membersOf = <V extends Vector>(value: V): readonly V[] => (isRank(value) ? (value.members as V[]) : [value]);

/** One branch serves the whole rank. A lane reaches a word only through the scratch memory. */
function fixUpIfAny<Values extends Vector[]>(k: Emitter, mask: Ints, usual: Values, mend: () => Values): Values {
  const registers = usual.map((value) => membersOf(value).map((member) => opsFor(k, member).of(member)));
  const either = (a: Ints, b: Ints): Ints => k.i32.or(a, b);
  k.i32.store("i32", at(k.scratch), reduceLanes(k, membersOf(mask).reduce(either), either), { lanes: 1 });
  k.when([k.word.load(at(k.scratch)), "ne", 0], () => {
    for (const [i, value] of mend().entries()) {
      for (const [j, register] of registers[i].entries()) k.set(register, memberOf(value, j));
    }
  });
  return registers.map(bundleOf) as Values;
}

export function interleaved(k: Emitter): Emitter & Arithmetic {
  const f32 = overMembers(k.f32);
  // Polynomials would otherwise be limited by loading each coefficient for each member.
  const mulAdd = (...operands: [FloatsLike, FloatsLike, FloatsLike]): Floats => {
    const isShared = operands.some(isRank);
    const [a, b, c] = operands.map((each) => (isShared && typeof each === "number" ? k.f32.of(each) : each));
    return f32.mulAdd(a, b, c);
  };
  return {
    ...k,
    f32: { ...f32, mulAdd },
    i32: overMembers(k.i32),
    fixUpIfAny: (mask, usual, mend) => fixUpIfAny(k, mask, usual, mend),
  };
}
