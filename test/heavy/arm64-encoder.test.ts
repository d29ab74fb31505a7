import { describe, expect, it } from "vitest";
import { at, type Emitter, type Floats } from "../../src/kernels/language/emitter.js";
import { quantizedGemm } from "../../src/kernels/matmul/quantized-kernels.js";
import { type Assembler, assemble, encode, type Label, memory } from "../../src/kernels/targets/arm64/assembler.js";
import { ACCESSES, type Field, FORMS, type Form } from "../../src/kernels/targets/arm64/forms.js";
import { trampoline } from "../../src/kernels/targets/arm64/machine.js";
import { neon, neonDot, neonI8mm } from "../../src/kernels/targets/arm64/neon.js";
import { findObjdump, listing } from "../support/objdump.js";

const objdump = findObjdump("aarch64", "elf64-littleaarch64");
/** Keeps the addresses that branches lead back to positive. */
const ORIGIN = 2 ** 33;

/** Numbers become decimal, and addresses count from the start of the code. */
function disassemble(code: Uint8Array, ...options: string[]): string[] {
  return listing(objdump, code, ["-maarch64", `--adjust-vma=${ORIGIN}`, ...options]).map(({ text }) =>
    text
      .replace(/\s*\/\/.*/, "")
      .replace(/\s+/g, " ")
      .replace(/(#?)(0x[0-9a-f]+)/g, (_, hash, number) => (hash ? `#${Number(number)}` : `${number - ORIGIN}`)),
  );
}

const written = (write: (a: Assembler) => void): string[] => disassemble(assemble(write));

/** The ends of its range, and each of its bits alone. */
function valuesOf({ min, max, step }: Field): number[] {
  const bits = Array.from({ length: 32 }, (_, bit) => step * 2 ** bit);
  return [min, max, ...bits, ...bits.map((bit) => -bit)].filter((value) => value >= min && value <= max);
}

/** Each field takes all its values in turn, while the others hold different ones. */
function casesOf({ fields }: Form): number[][] {
  const values = fields.map(valuesOf);
  const usual = values.map((each, index) => each[(2 + index) % each.length]);
  return [usual, ...values.flatMap((each, index) => each.map((value) => usual.with(index, value)))];
}

function spelt({ syntax }: Form, values: number[], address: number): string {
  const origins: Record<string, number> = { near: address, far: address, page: address - (address % 4096) };
  let index = 0;
  return syntax.replace(/<(\w+)>/g, (_, name) => `${values[index++] + (origins[name] ?? 0)}`);
}

/** Register 31 has two names, and objdump leaves some zeros out. */
const plain = (text: string): string =>
  text
    .replace(/\b(sp|xzr)\b/g, "x31")
    .replace(/\bwzr\b/g, "w31")
    .replace(/, #0\]/, "]")
    .replace(/, lsl #0$/, "");

describe("AArch64 code, as read by objdump", () => {
  it.each([...Object.values(FORMS), ...Object.values(ACCESSES).flat()])("$syntax", (form) => {
    const cases = casesOf(form);
    const code = new Uint8Array(Int32Array.from(cases, (values) => encode(form, values)).buffer);
    const expected = cases.map((values, index) => spelt(form, values, 4 * index));
    expect(disassemble(code, "-Mno-aliases").map(plain)).toEqual(expected.map(plain));
    for (const [index, { min, max, step }] of form.fields.entries()) {
      for (const value of [min - step, max + step, min + step / 2]) {
        expect(() => encode(form, cases[0].with(index, value))).toThrow(/cannot take/);
      }
    }
  });

  it.each([
    [65520, ["ldr q1, [x2, #65520]"]],
    [-256, ["ldur q1, [x2, #-256]"]],
    [264, ["add x16, x2, #264", "ldr q1, [x16]"]],
    [65536, ["add x16, x2, #16, lsl #12", "ldr q1, [x16]"]],
    [-4097, ["sub x16, x2, #1, lsl #12", "sub x16, x16, #1", "ldr q1, [x16]"]],
    [2 ** 24, ["mov x16, #0", "movk x16, #256, lsl #16", "add x16, x2, x16", "ldr q1, [x16]"]],
  ])("reaches the offset %i", (offset, expected) => {
    expect(written((a) => a.access("ldr.16", memory(2, offset), 1))).toEqual(expected);
  });

  it("branches and loads constants across more than a megabyte", () => {
    const padding = 2 ** 18;
    const lines = written((a) => {
      const head: Label = {};
      a.bind(head);
      a.loadConstant(3, Int32Array.of(1, 2, 3, 4));
      for (let count = 0; count < padding; count++) a.emit("nop");
      a.jump(head, "lt");
    });
    const end = 4 * (padding + 5);
    expect(lines.slice(0, 3)).toEqual([`adrp x16, ${2 ** 20}`, "add x16, x16, #32", "ldr q3, [x16]"]);
    expect(lines.slice(padding + 3, padding + 5)).toEqual([`b.ge ${end}`, "b 0"]);
  });

  it("synchronises a thread's instructions before each kernel", () => {
    expect(disassemble(trampoline())).toEqual(["isb", "br x2"]);
  });

  it("restores what AAPCS64 has it keep, and leaves the platform's registers alone", () => {
    const lines = disassemble(
      neon.assemble((k) => {
        const words = Array.from({ length: 41 }, (_, index) => k.argument(index));
        const vectors = words.map((word) => k.f32.load("f32", at(word)));
        for (const [index, word] of words.entries()) k.f32.store("f32", at(word), vectors[index]);
      }),
    );
    const kept = [19, 20, 21, 22, 23, 24, 25, 26, 27, 28].map((n) => `x${n}`);
    kept.push(...[8, 9, 10, 11, 12, 13, 14, 15].map((n) => `d${n}`));
    const saves = lines.slice(1, 1 + kept.length);
    expect(saves.map((line) => line.match(/^str (\w+), \[sp/)?.[1])).toEqual(kept);
    expect(Number(lines[0].match(/^sub sp, sp, #(\d+)$/)?.[1]) % 16).toBe(0);
    const ending = [...saves.map((line) => line.replace("str", "ldr")), lines[0].replace("sub", "add"), "ret"];
    expect(lines.slice(-ending.length)).toEqual(ending);
    expect(lines.filter((line) => /\b[xw](18|29|30)\b/.test(line))).toEqual([]);
  });

  /** Two rows of sums, each of which takes a broadcast times a shared vector. */
  const tile = (k: Emitter): void => {
    const { f32, i32 } = k;
    const [floats, ints] = [[0, 0].map(f32.of), [0, 0].map(i32.of)];
    k.repeat(9, () => {
      const shared = i32.load("i32", at(k.scratch));
      for (const [row, sum] of floats.entries()) {
        k.set(sum, f32.mulAdd(f32.broadcast("f32", at(k.scratch, 4 * row)), f32.fromBits(shared), sum));
      }
      for (const [row, sum] of ints.entries()) {
        k.set(sum, k.packed.dotInt8(shared, i32.broadcast("i32", at(k.scratch, 4 * row)), sum));
      }
    });
  };

  it("multiplies by elements, with no move or broadcast, and uses sdot only where it may", () => {
    const mnemonics = (code: Uint8Array): string[] => disassemble(code).map((line) => line.split(" ")[0]);
    const loop = "ldr ldr fmla ldr fmla ldr sdot ldr sdot subs b.ne";
    expect(mnemonics(neonDot.assemble(tile)).join(" ")).toContain(loop);
    expect(mnemonics(neon.assemble(tile))).not.toContain("sdot");
  });

  it.each(["q4_0", "q5_1", "q8_0", "q4_k", "q6_k"] as const)(
    "the innermost loop of the %s GEMM neither spills nor copies",
    (dtype) => {
      for (const [target, product, count] of [
        [neonDot, "sdot", 128],
        [neonI8mm, "smmla", 64],
      ] as const) {
        const gemm = quantizedGemm(target, dtype);
        const lines = disassemble(
          target.assemble((k) => {
            const sums = gemm.emit(k, gemm.tiles(100)[0], { a: k.scratch, b: k.scratch, value: () => k.argument(0) });
            for (const sum of sums.flat()) k.f32.store("f32", at(k.scratch), sum as Floats);
          }),
        );
        const end = lines.findIndex((line) => line.startsWith("b.ne"));
        const loop = lines.slice(Number(lines[end].split(" ")[1]) / 4, end);
        expect(loop.filter((line) => line.startsWith(product))).toHaveLength(count);
        expect(loop.filter((line) => /\bsp\b|^mov v/.test(line))).toEqual([]);
      }
    },
  );
});
