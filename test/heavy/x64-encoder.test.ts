import { describe, expect, it } from "vitest";
import { at, type Emitter } from "../../src/kernels/language/emitter.js";
import {
  Assembler,
  K,
  label,
  memory,
  R32,
  R64,
  type X64Memory,
  type X64Operand,
  type X64Register,
  XMM,
  YMM,
  ZMM,
} from "../../src/kernels/targets/x64/assembler.js";
import { avx2 } from "../../src/kernels/targets/x64/avx2.js";
import { avx512 } from "../../src/kernels/targets/x64/avx512.js";
import { type Form, formsOf, ROWS } from "../../src/kernels/targets/x64/forms.js";
import { featureProbe, trampoline } from "../../src/kernels/targets/x64/stubs.js";
import { findObjdump, type Line, listing } from "../support/objdump.js";

const FORMS = [...new Set(ROWS.map(([syntax]) => syntax.split(" ")[0]))].flatMap((mnemonic) => formsOf(mnemonic));

const objdump = findObjdump("x86_64", "elf64-x86-64");

function disassemble(code: Uint8Array): Line[] {
  return listing(objdump, code, ["-mi386:x86-64", "-Mintel"]).map(({ address, text }) => ({
    address,
    // The comment gives the address that a RIP-relative operand comes to.
    text: text
      .replace(/\[rip\+\w+\](.*?) *# (\w+)/, "[$2]$1")
      .replace("{vex} ", "")
      .replace(/ +/g, " ")
      .trim(),
  }));
}

const LEGACY_NAMES = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"];
const REGISTERS = {
  r64: R64.map((operand, n) => ({ operand, text: n < 8 ? `r${LEGACY_NAMES[n]}` : `r${n}` })),
  r32: R32.map((operand, n) => ({ operand, text: n < 8 ? `e${LEGACY_NAMES[n]}` : `r${n}d` })),
  xmm: XMM.map((operand, n) => ({ operand, text: `xmm${n}` })),
  ymm: YMM.map((operand, n) => ({ operand, text: `ymm${n}` })),
  zmm: ZMM.map((operand, n) => ({ operand, text: `zmm${n}` })),
  k: K.map((operand, n) => ({ operand, text: `k${n}` })),
};
const SIZES: Record<string, string> = {
  m: "",
  m8: "BYTE PTR ",
  m16: "WORD PTR ",
  m32: "DWORD PTR ",
  m64: "QWORD PTR ",
  m128: "XMMWORD PTR ",
  m256: "YMMWORD PTR ",
  m512: "ZMMWORD PTR ",
  m32bcst: "DWORD BCST ",
};
const OFFSETS = [0, 1, -1, 127, -128, 128, -129, 0x12345678, 2 ** 31 - 1, -(2 ** 31)];
/** EVEX scales a one-byte displacement by the size of the operand: these lie about its limits for each size. */
const SCALED_OFFSETS = [2, 4, 8, 16, 32, 64].flatMap((size) => [-129, -128, 1, 127, 128].map((count) => count * size));
const IMMEDIATES: Record<string, number[]> = {
  // Those below 32 are left out, since objdump spells a comparison's predicate as part of its mnemonic.
  uimm8: [32, 0x4e, 127, 128, 255],
  imm8: [0, 1, -1, 127, -128],
  imm32: [128, -129, 0x12345678, 2 ** 31 - 1, -(2 ** 31)],
  imm64: [2 ** 31, -(2 ** 31) - 1, 0x1234_5678_9abc, Number.MAX_SAFE_INTEGER, Number.MIN_SAFE_INTEGER],
};
const CONSTANTS = [1, 2].map((first) => Int32Array.from({ length: 8 }, (_, lane) => first - 0x1010101 * lane));

const hex = (value: number | bigint): string => `0x${value.toString(16)}`;

interface Sample {
  readonly operand: X64Operand;
  readonly text: string;
}

function samples(kind: string, form: Form): Sample[] {
  const isEvex = form.vex?.isEvex ?? false;
  if (kind in REGISTERS) return REGISTERS[kind as keyof typeof REGISTERS].slice(0, isEvex ? 32 : 16);
  if (kind in IMMEDIATES) {
    const bits = form.operands[0][0] === "r32" ? 32 : 64;
    return IMMEDIATES[kind].map((value) => ({ operand: value, text: hex(BigInt.asUintN(bits, BigInt(value))) }));
  }
  if (kind.startsWith("vm32")) {
    const indices = samples(`${kind.at(-1)}mm`, form);
    const based = samples("m32", form).filter(({ operand }) => (operand as X64Memory).kind === "memory");
    return based.map(({ operand, text }, n) => ({
      operand: { ...(operand as X64Memory), index: indices[n % indices.length].operand as X64Register },
      text: text.replace(/\[\w+/, `$&+${indices[n % indices.length].text}*4`),
    }));
  }
  const broadcast = kind === "m32bcst";
  const based = REGISTERS.r64.flatMap(({ operand, text }, n) =>
    [...OFFSETS, ...(isEvex && n % 5 === 0 ? SCALED_OFFSETS : [])].map((offset) => {
      const isShown = offset !== 0 || text === "rbp" || text === "r13";
      const displacement = isShown ? `${offset < 0 ? "-" : "+"}${hex(Math.abs(offset))}` : "";
      return { operand: { ...memory(operand, offset), broadcast }, text: `${SIZES[kind]}[${text}${displacement}]` };
    }),
  );
  const pooled = CONSTANTS.map((lanes, index): Sample => {
    return { operand: { kind: "constant", lanes, broadcast }, text: `${SIZES[kind]}[constant ${index}]` };
  });
  return [...based, ...pooled];
}

/** Every sample of each operand, against each mix of low and high samples in the others. */
function combinations(form: Form): Sample[][] {
  const all = form.operands.map((kinds) => kinds.flatMap((kind) => samples(kind, form)));
  const product = (lists: Sample[][]): Sample[][] =>
    lists.reduce<Sample[][]>((rows, list) => rows.flatMap((row) => list.map((sample) => [...row, sample])), [[]]);
  const few = all.map((list, place) => [list[place + 1], list[list.length - 1 - place]]);
  return all.length === 0 ? [[]] : all.flatMap((list, place) => product(few.with(place, list)));
}

/** A gather's vectors must differ. */
function hasDistinctVectors(row: Sample[]): boolean {
  return new Set(row.map(({ text }) => text.match(/[yz]mm\d+/)?.[0])).size === row.length;
}

function masked([first, ...rest]: Sample[], number: number, zeroes: boolean): Sample[] {
  const operand = { ...(first.operand as X64Register), mask: { register: K[number], zeroes } };
  return [{ operand, text: `${first.text}{k${number}}${zeroes ? "{z}" : ""}` }, ...rest];
}

/** The operands for which the assembler must choose this form: without a mask or a high register, VEX comes first. */
function casesOf(form: Form): Sample[][] {
  const rows = combinations(form);
  const { mnemonic, vex, encodings: places } = form;
  if (mnemonic === "vpgatherdd") {
    return rows.filter(hasDistinctVectors).map((row, n) => (vex?.isEvex ? masked(row, 1 + (n % 7), false) : row));
  }
  if (!vex?.isEvex) return rows;
  const hasVexTwin = FORMS.some((other) => !other.vex?.isEvex && other.mnemonic === mnemonic) && vex.length < 2;
  const plain = rows.filter((row) => !hasVexTwin || row.some(({ text }) => /mm(1[6-9]|[23]\d)/.test(text)));
  if (!/^vmov(ups|dqu)/.test(mnemonic)) return plain;
  return [...plain, ...rows.map((row, n) => masked(row, 1 + (n % 7), places === "RM" && n % 2 === 0))];
}

const syntax = ({ mnemonic, operands }: Form): string =>
  `${mnemonic} ${operands.map((kinds) => kinds.join("/")).join(", ")}`;
const isJump = (form: Form): boolean => form.encodings === "D";
const named = (forms: Form[]): [string, Form][] => forms.map((form) => [syntax(form), form]);

describe("x86-64 code, as read by objdump", () => {
  it.each(named(FORMS.filter((form) => !isJump(form))))("%s", (_, form) => {
    const a = new Assembler();
    const cases = casesOf(form);
    expect(cases.length).toBeGreaterThan(0);
    for (const row of cases) expect(a.emit(form.mnemonic, ...row.map(({ operand }) => operand))).toBe(form);
    const code = a.finish();

    const mnemonic = syntax(form).endsWith("imm64") ? "movabs" : form.mnemonic;
    const locate = (_: string, index: string): string => {
      const address = Buffer.from(code).indexOf(new Uint8Array(CONSTANTS[Number(index)].buffer));
      expect(address % 32).toBe(0);
      return hex(address);
    };
    const expected = cases.map((row) =>
      `${mnemonic} ${row.map(({ text }) => text).join(",")}`.trim().replace(/constant (\d)/, locate),
    );
    const actual = disassemble(code).map(({ text }) => text);
    expect(actual.slice(0, cases.length)).toEqual(expected);
  });

  it.each(named(FORMS.filter(isJump)))("%s", (_, form) => {
    const isShort = form.operands[0][0] === "rel8";
    for (const distance of isShort ? [0, -1, -126] : [-127, -70_000, 1, 200, 70_000]) {
      const a = new Assembler();
      const target = label();
      const pad = (): void => {
        for (let count = Math.abs(distance); count > 0; count--) a.emit("nop");
      };
      if (distance <= 0) a.bind(target);
      if (distance <= 0) pad();
      expect(a.emit(form.mnemonic, target)).toBe(form);
      if (distance > 0) pad();
      if (distance > 0) a.bind(target);
      const code = a.finish();
      const { text } = disassemble(code)[Math.max(0, -distance)];
      expect(text).toBe(`${form.mnemonic} ${hex(distance > 0 ? code.length : 0)}`);
    }
  });

  it("pads with nops from every position", () => {
    const a = new Assembler();
    for (let length = 1; length <= 32; length++) {
      for (let count = 0; count < length; count++) a.emit("ret");
      a.align(32);
    }
    const code = a.finish();
    expect(code.length).toBe(32 * 32);
    expect(new Set(disassemble(code).map(({ text }) => text.split(" ")[0]))).toEqual(new Set(["ret", "nop"]));
  });

  it("keeps the stubs to what every x86-64 processor has", () => {
    expect(disassemble(trampoline()).map(({ text }) => text)).toEqual(["jmp rdx"]);
    const mnemonics = new Set(disassemble(featureProbe()).map(({ text }) => text.split(" ")[0]));
    expect(mnemonics).toEqual(new Set(["push", "mov", "cpuid", "and", "je", "xgetbv", "pop", "ret"]));
  });

  /** The mnemonics in the kernel's one loop, whose head must be aligned. */
  function loopOf(body: (k: Emitter) => void, target = avx2): string[] {
    const lines = disassemble(target.assemble(body));
    const last = lines.findIndex(({ text }) => text.startsWith("jne"));
    const head = Number(lines[last].text.split(" ")[1]);
    expect(head % 32).toBe(0);
    return lines.slice(0, last + 1).flatMap(({ address, text }) => (address >= head ? text.split(" ", 1) : []));
  }

  it("emits a 6 x 16 tile with no move or spill", () => {
    const loop = loopOf((k) => {
      const [left, right, count] = [0, 1, 2].map(k.argument);
      const sums = Array.from({ length: 6 }, () => [k.f32.of(0), k.f32.of(0)]);
      const step = (): void => {
        const columns = [0, 32].map((offset) => k.f32.load("f32", at(right, offset)));
        for (const [row, pair] of sums.entries()) {
          const factor = k.f32.broadcast("f32", at(left, 4 * row));
          for (const [side, sum] of pair.entries()) k.set(sum, k.f32.mulAdd(factor, columns[side], sum));
        }
        k.word.advance(left, 24);
        k.set(right, k.word.add(right, 64));
      };
      k.repeat(count, step, { hot: true });
      for (const sum of sums.flat()) k.f32.store("f32", at(k.scratch), sum);
    });
    const rows = Array(6).fill(["vbroadcastss", "vfmadd231ps", "vfmadd231ps"]).flat();
    expect(loop).toEqual(["vmovups", "vmovups", ...rows, "add", "add", "dec", "jne"]);
  });

  it("folds broadcasts, and masks a tail, with AVX-512", () => {
    const loop = loopOf((k) => {
      const { f32 } = k;
      const sum = f32.of(0);
      k.repeat(9, () => {
        const tail = f32.load("f32", at(k.scratch), { lanes: 13 });
        k.set(sum, f32.mulAdd(f32.broadcast("f32", at(k.scratch, 64)), tail, sum));
        f32.store("f32", at(k.scratch), f32.mul(sum, 3), { lanes: 13 });
      });
    }, avx512);
    expect(loop).toEqual(["kmovw", "vmovups", "vfmadd231ps", "vmulps", "kmovw", "vmovups", "dec", "jne"]);
  });

  it("folds loads and constants, and computes a chain of sums in place", () => {
    const loop = loopOf((k) => {
      const { f32, i32, packed } = k;
      const [x, sum, halves] = [f32.of(2), f32.of(0), i32.of(0)];
      k.repeat(9, () => {
        const first = f32.mulAdd(f32.load("f32", at(k.scratch)), x, sum);
        k.set(sum, f32.mulAdd(f32.mulAdd(first, 3, x), x, 4));
        k.set(halves, packed.addInt16(i32.and(15, halves), i32.bitsOf(f32.load("f32", at(k.scratch)))));
      });
    });
    expect(loop).toEqual(["vfmadd231ps", "vfmadd132ps", "vfmadd213ps", "vpand", "vpaddw", "dec", "jne"]);
  });
});
