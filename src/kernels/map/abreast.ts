/**
 * Several vectors that go through the same code abreast, an instruction of each in turn. A processor looks only so far
 * ahead, so long chains such as `exp` overlap poorly when they come one after another.
 */
import type { Emitter, Floats, FloatsLike, Vector } from "../language/emitter.js";

type Rank = Vector & { readonly members: readonly Vector[] };

const isRank = (value: unknown): value is Rank => typeof value === "object" && value !== null && "members" in value;

/** One value for the arithmetic of an `abreast` emitter. */
export function rankOf(members: readonly Vector[]): Vector {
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
      return members ? rankOf(members) : op(...args);
    },
  ]);
  return Object.fromEntries(lifted);
}

export function abreast(k: Emitter): Emitter {
  const f32 = overMembers(k.f32);
  // Polynomials would otherwise be limited by loading each coefficient for each member.
  const mulAdd = (...operands: [FloatsLike, FloatsLike, FloatsLike]): Floats => {
    const isShared = operands.some(isRank);
    const [a, b, c] = operands.map((each) => (isShared && typeof each === "number" ? k.f32.of(each) : each));
    return f32.mulAdd(a, b, c);
  };
  return { ...k, f32: { ...f32, mulAdd }, i32: overMembers(k.i32) };
}
