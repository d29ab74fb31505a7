/** Makes a `Target` of a `Machine`: records a kernel's calls, allocates its registers and has the machine encode it. */
import { allocate } from "./allocate.js";
import { Builder, checkInteger } from "./builder.js";
import { foldLoads, mergeCopies, tieOperands } from "./copies.js";
import { type Address, at, type Emitter, type Target, type Word, type WordLike, type WordOps } from "./emitter.js";
import type { Machine, Operation, Register } from "./program.js";
import { floatOps, intOps, packedOps, vectorOperand } from "./vectors.js";

const ARGUMENT_BYTES = 8;

const word = ({ id }: Register): Word => ({ kind: "word", id });

export function defineTarget(description: Omit<Target, "assemble">, machine: Machine): Target {
  const target: Target = {
    ...description,
    assemble(body) {
      const builder = new Builder(machine, target);
      body(createEmitter(builder, target));
      const { program } = builder;
      foldLoads(program, machine);
      tieOperands(program, machine);
      mergeCopies(program);
      allocate(program, machine);
      return machine.lower(program);
    },
  };
  return target;
}

function createEmitter(b: Builder, target: Target): Emitter {
  const [args, scratch] = b.parameters().map(word);
  const argumentAddress = (index: number): Address => at(args, index * ARGUMENT_BYTES);
  let settled = 0;
  const k: Emitter = {
    target,
    word: wordOps(b),
    f32: floatOps(b, () => k),
    i32: intOps(b),
    packed: packedOps(b, target),
    scratch,
    argument: (index) => word(b.word("move", [b.address(argumentAddress(index))])),
    argumentAddress,
    set(register, value) {
      if (typeof value !== "number") b.emit("move", b.register(register), [b.register(value)]);
      else if (register.kind === "word") b.emit("move", b.register(register), [b.wordOperand(value)]);
      else b.emit("move", b.register(register), [vectorOperand(b, register.kind, value)]);
    },
    repeat(count, body, options) {
      const loop = (): void => {
        const counter = b.word("move", [b.wordOperand(count)]);
        b.nest(options?.hot ? "hot loop" : "loop", () => {
          b.emit("loop", undefined, []);
          body();
          b.emit("countDown", counter, [counter]);
          b.emit("again", undefined, [counter]);
        });
      };
      if (typeof count !== "number") k.when([count, "gt", 0], loop);
      else if (count >= 1) loop();
    },
    when([left, comparison, right], then, otherwise) {
      b.emit(`if.${comparison}`, undefined, [b.register(left), b.wordOperand(right)]);
      b.nest("branch", then);
      if (otherwise) {
        b.emit("else", undefined, []);
        b.nest("branch", otherwise);
      }
      b.emit("end", undefined, []);
    },
    prefetch: (address) => b.emit("prefetch", undefined, [b.address(address)]),
    settle(vectors) {
      if (!target.hoistsLoads) return;
      // An exit that needs the values. Scratch is aligned, so it is never taken; no two are alike, so none is merged.
      k.when([scratch, "eq", 2 * ++settled + 1], () => {
        for (const vector of vectors) b.emit("store", undefined, [b.address(at(scratch)), b.register(vector)]);
        b.emit("fail", undefined, []);
      });
    },
    fail(detail) {
      k.word.store(at(scratch), detail);
      b.emit("fail", undefined, []);
    },
  };
  return k;
}

function wordOps(b: Builder): WordOps {
  const apply = (operation: Operation, x: Word, y: WordLike): Word =>
    word(b.word(operation, [b.register(x), b.wordOperand(y)]));
  return {
    of: (value) => word(b.word("move", [b.wordOperand(value)])),
    add: (x, y) => apply("word.add", x, y),
    sub: (x, y) => (typeof y === "number" ? apply("word.add", x, -y) : apply("word.sub", x, y)),
    mul: (x, y) => apply("word.mul", x, y),
    min: (x, y) => apply("word.min", x, y),
    max: (x, y) => apply("word.max", x, y),
    shiftRight: (x, bits) => word(b.word("word.shiftRight", [b.register(x)], checkInteger("a shift", bits, 0, 31))),
    advance(x, by) {
      if (by !== 0) b.emit("word.add", b.register(x), [b.register(x), b.wordOperand(by)]);
    },
    load: (address) => word(b.word("word.load", [b.address(address)])),
    store: (address, value) => b.emit("word.store", undefined, [b.address(address), b.register(value)]),
  };
}
