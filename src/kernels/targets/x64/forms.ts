/**
 * Every instruction form that can be emitted, in the notation of Intel's manual: the syntax, where each operand is
 * encoded, and the opcode. The places are R (ModRM.reg), M (ModRM.rm), V (VEX.vvvv), O (added to the opcode), I (an
 * immediate), S (a register in an immediate's top half) and D (a jump's distance). The first row that fits is used.
 */
type Row = readonly [syntax: string, places: string, opcode: string];

const GENERAL: readonly Row[] = [
  ["mov r64, r64/m64", "RM", "W 8B"],
  ["mov m64, r64", "MR", "W 89"],
  ["mov m32, r32", "MR", "89"],
  ["mov r32, imm32", "OI", "B8"],
  ["mov r64, imm32", "MI", "W C7 /0"],
  ["mov r64, imm64", "OI", "W B8"],
  ["movsxd r64, m32", "RM", "W 63"],
  ["lea r64, m", "RM", "W 8D"],
  ["add r64, r64", "RM", "W 03"],
  ["add r64, imm8", "MI", "W 83 /0"],
  ["add r64, imm32", "MI", "W 81 /0"],
  ["sub r64, r64", "RM", "W 2B"],
  ["and r64, imm32", "MI", "W 81 /4"],
  ["cmp r64, r64", "RM", "W 3B"],
  ["cmp r64, imm8", "MI", "W 83 /7"],
  ["cmp r64, imm32", "MI", "W 81 /7"],
  ["imul r64, r64", "RM", "W 0F AF"],
  ["imul r64, r64, imm32", "RMI", "W 69"],
  ["neg r64", "M", "W F7 /3"],
  ["dec r64", "M", "W FF /1"],
  ["sar r64, uimm8", "MI", "W C1 /7"],
  ["cmovl r64, r64", "RM", "W 0F 4C"],
  ["cmovg r64, r64", "RM", "W 0F 4F"],
  ["push r64", "O", "50"],
  ["pop r64", "O", "58"],
  ["jmp rel32", "D", "E9"],
  ["jmp r64", "M", "FF /4"],
  ["call r64", "M", "FF /2"],
  ["jne rel8", "D", "75"],
  ["je rel32", "D", "0F 84"],
  ["jne rel32", "D", "0F 85"],
  ["jl rel32", "D", "0F 8C"],
  ["jge rel32", "D", "0F 8D"],
  ["jle rel32", "D", "0F 8E"],
  ["jg rel32", "D", "0F 8F"],
  ["ret", "", "C3"],
  ["nop", "", "90"],
  ["nop m32", "M", "0F 1F /0"],
  ["prefetcht0 m8", "M", "0F 18 /1"],
  ["cpuid", "", "0F A2"],
  ["xgetbv", "", "0F 01 D0"],
];

const VECTOR: readonly Row[] = [
  ["movups xmm, m128", "RM", "0F 10"],
  ["movups m128, xmm", "MR", "0F 11"],
  ["vzeroupper", "", "VEX.128.NP.0F 77"],
  ["vmovups ymm, ymm/m256", "RM", "VEX.256.NP.0F 10"],
  ["vmovups m256, ymm", "MR", "VEX.256.NP.0F 11"],
  ["vmovups xmm, m128", "RM", "VEX.128.NP.0F 10"],
  ["vmovups m128, xmm", "MR", "VEX.128.NP.0F 11"],
  ["vmovd xmm, r32/m32", "RM", "VEX.128.66.0F 6E"],
  ["vmovd m32, xmm", "MR", "VEX.128.66.0F 7E"],
  ["vmovq xmm, m64", "RM", "VEX.128.F3.0F 7E"],
  ["vmovq m64, xmm", "MR", "VEX.128.66.0F D6"],
  ["vpinsrb xmm, xmm, m8, uimm8", "RVMI", "VEX.128.66.0F3A 20"],
  ["vpinsrw xmm, xmm, m16, uimm8", "RVMI", "VEX.128.66.0F C4"],
  ["vpinsrd xmm, xmm, m32, uimm8", "RVMI", "VEX.128.66.0F3A 22"],
  ["vpextrb m8, xmm, uimm8", "MRI", "VEX.128.66.0F3A 14"],
  ["vpextrw m16, xmm, uimm8", "MRI", "VEX.128.66.0F3A 15"],
  ["vpextrd m32, xmm, uimm8", "MRI", "VEX.128.66.0F3A 16"],
  ["vinserti128 ymm, ymm, xmm, uimm8", "RVMI", "VEX.256.66.0F3A 38"],
  ["vextracti128 xmm, ymm, uimm8", "MRI", "VEX.256.66.0F3A 39"],
  ["vpbroadcastb ymm, m8", "RM", "VEX.256.66.0F38 78"],
  ["vpbroadcastw ymm, m16", "RM", "VEX.256.66.0F38 79"],
  ["vbroadcastss ymm, xmm/m32", "RM", "VEX.256.66.0F38 18"],
  ["vpgatherdd ymm, vm32y, ymm", "RMV", "VEX.256.66.0F38 90"],
  ["vpmovsxbd ymm, xmm/m64", "RM", "VEX.256.66.0F38 21"],
  ["vpmovsxwd ymm, xmm/m128", "RM", "VEX.256.66.0F38 23"],
  ["vpmovzxbd ymm, xmm/m64", "RM", "VEX.256.66.0F38 31"],
  ["vpmovzxwd ymm, xmm/m128", "RM", "VEX.256.66.0F38 33"],
  ["vcvtph2ps ymm, xmm/m128", "RM", "VEX.256.66.0F38 13"],
  ["vcvtps2ph xmm, ymm, uimm8", "MRI", "VEX.256.66.0F3A 1D"],
  ["vcvtdq2ps ymm, ymm/m256", "RM", "VEX.256.NP.0F 5B"],
  ["vcvtps2dq ymm, ymm/m256", "RM", "VEX.256.66.0F 5B"],

  ["vaddps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 58"],
  ["vmulps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 59"],
  ["vsubps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5C"],
  ["vminps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5D"],
  ["vdivps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5E"],
  ["vmaxps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5F"],
  ["vsqrtps ymm, ymm/m256", "RM", "VEX.256.NP.0F 51"],
  ["vroundps ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F3A 08"],
  ["vcmpps ymm, ymm, ymm/m256, uimm8", "RVMI", "VEX.256.NP.0F C2"],
  ["vfmadd132ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 98"],
  ["vfmadd213ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 A8"],
  ["vfmadd231ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 B8"],

  ["vpaddd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FE"],
  ["vpaddw ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FD"],
  ["vpsubd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FA"],
  ["vpmulld ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 40"],
  ["vpminsd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 39"],
  ["vpmaxsd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 3D"],
  ["vpabsd ymm, ymm/m256", "RM", "VEX.256.66.0F38 1E"],
  ["vpcmpeqd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 76"],
  ["vpcmpgtd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 66"],
  ["vpmaddwd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F F5"],
  ["vpmaddubsw ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 04"],
  ["vpand ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F DB"],
  ["vpor ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F EB"],
  ["vpxor ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F EF"],
  ["vpslld ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /6"],
  ["vpsrld ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /2"],
  ["vpsrad ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /4"],
  ["vpsllw ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 71 /6"],
  ["vpsraw ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 71 /4"],

  ["vblendvps ymm, ymm, ymm/m256, ymm", "RVMS", "VEX.256.66.0F3A 4A"],
  ["vpshufb ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 00"],
  ["vpshufd ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F 70"],
  ["vpermq ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F3A W 00"],
  ["vperm2i128 ymm, ymm, ymm, uimm8", "RVMI", "VEX.256.66.0F3A 46"],
  ["vpunpckldq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 62"],
  ["vpunpckhdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6A"],
  ["vpunpcklqdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6C"],
  ["vpunpckhqdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6D"],
];

/** The fields of a VEX prefix that the form fixes. */
export interface Vex {
  readonly length: number;
  readonly prefix: number;
  readonly map: number;
}

/** One bit for each kind of operand. `m` stands for memory of any size. */
export const KIND = {
  r64: 1,
  r32: 2,
  xmm: 4,
  ymm: 8,
  m: 16,
  vm32y: 32,
  uimm8: 64,
  imm8: 128,
  imm32: 256,
  imm64: 512,
  rel8: 1024,
  rel32: 2048,
} as const;

export interface Form {
  readonly mnemonic: string;
  /** For each operand, the kinds that it may be. */
  readonly operands: readonly (readonly string[])[];
  /** The same, as bits of `KIND`. */
  readonly accepts: readonly number[];
  readonly places: string;
  /** Which operand is encoded in each place; -1 for none. */
  readonly at: Readonly<Record<"R" | "M" | "V" | "O" | "S", number>>;
  readonly vex: Vex | undefined;
  /** REX.W or VEX.W. */
  readonly wide: boolean;
  readonly opcode: readonly number[];
  /** What ModRM.reg holds where no operand does. */
  readonly extension: number;
}

function parseVex(text: string): Vex {
  const [, length, prefix, map] = text.split(".");
  return {
    length: ["128", "256"].indexOf(length),
    prefix: ["NP", "66", "F3", "F2"].indexOf(prefix),
    map: ["0F", "0F38", "0F3A"].indexOf(map) + 1,
  };
}

function addKind(bits: number, kind: string): number {
  return bits | (kind[0] === "m" ? KIND.m : KIND[kind as keyof typeof KIND]);
}

function parse([syntax, places, opcode]: Row): Form {
  const [mnemonic, ...operands] = syntax.split(/,? /);
  const parts = opcode.split(" ");
  const kinds = operands.map((operand) => operand.split("/"));
  const at = (place: string): number => places.indexOf(place);
  return {
    mnemonic,
    operands: kinds,
    accepts: kinds.map((each) => each.reduce(addKind, 0)),
    places,
    at: { R: at("R"), M: at("M"), V: at("V"), O: at("O"), S: at("S") },
    vex: parts[0].startsWith("VEX") ? parseVex(parts[0]) : undefined,
    wide: parts.includes("W"),
    opcode: parts.filter((part) => /^[0-9A-F]{2}$/.test(part)).map((part) => Number.parseInt(part, 16)),
    extension: Number(opcode.split("/")[1] ?? 0),
  };
}

export const FORMS: readonly Form[] = [...GENERAL, ...VECTOR].map(parse);
