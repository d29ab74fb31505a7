/**
 * Every instruction form that can be emitted: its syntax in Arm's manual, without aliases, and its fixed bits. Each name
 * in angle brackets is a field, and `emit` takes their values in that order.
 */
export interface Form {
  readonly syntax: string;
  readonly opcode: number;
  readonly fields: readonly Field[];
}

/** An operand's bit field. It encodes the multiples of `step` from `min` to `max`. */
export interface Field {
  readonly min: number;
  readonly max: number;
  readonly step: number;
  bits(value: number): number;
}

function field(position: number, width: number, step = 1, min = 0): Field {
  const max = min + (2 ** width - 1) * step;
  return { min, max, step, bits: (value) => ((value / step) & (2 ** width - 1)) << position };
}

const signed = (position: number, width: number, step = 1): Field =>
  field(position, width, step, -(2 ** (width - 1)) * step);

const rightShift = (width: number): Field => ({ min: 1, max: width, step: 1, bits: (by) => (width - by) << 16 });

/** A lane is encoded as the position of its first byte, in two pieces. */
function lane(bytes: number): Field {
  const bits = (index: number): number => (((index * bytes) >> 3) << 30) | (((index * bytes) & 7) << 10);
  return { min: 0, max: 16 / bytes - 1, step: 1, bits };
}

/** What an immediate of `add` spans, and the unit in which `adrp` counts. */
export const PAGE = 4096;

const FIELDS: Readonly<Record<string, Field>> = {
  d: field(0, 5),
  n: field(5, 5),
  m: field(16, 5),
  imm12: field(10, 12),
  imm16: field(5, 16),
  half: field(21, 2, 16),
  bits16: field(16, 4),
  bits32: field(16, 5),
  bits64: field(16, 6),
  right16: rightShift(16),
  right32: rightShift(32),
  right64: rightShift(64),
  element: field(19, 2),
  // The lane of a by-element factor, whose two bits lie apart.
  index: { min: 0, max: 3, step: 1, bits: (index) => ((index & 1) << 21) | ((index >> 1) << 11) },
  lane1: lane(1),
  lane2: lane(2),
  lane4: lane(4),
  unscaled: signed(12, 9),
  ...Object.fromEntries([1, 2, 4, 8, 16].map((bytes) => [`scaled${bytes}`, field(10, 12, bytes)])),
  near: signed(5, 19, 4),
  far: signed(0, 26, 4),
  page: {
    ...signed(0, 21, PAGE),
    bits: (distance) => (((distance / PAGE) & 3) << 29) | ((((distance / PAGE) >> 2) & 0x7ffff) << 5),
  },
};

function form(syntax: string, opcode: number): Form {
  return { syntax, opcode, fields: Array.from(syntax.matchAll(/<(\w+)>/g), ([, name]) => FIELDS[name]) };
}

const two = (mnemonic: string, opcode: number, to = "4s", from = to): Form =>
  form(`${mnemonic} v<d>.${to}, v<n>.${from}`, opcode);
const three = (mnemonic: string, opcode: number, to = "4s", from = to): Form =>
  form(`${mnemonic} v<d>.${to}, v<n>.${from}, v<m>.${from}`, opcode);

export const FORMS = {
  add: form("add x<d>, x<n>, x<m>", 0x8b000000),
  addTimes4: form("add x<d>, x<n>, x<m>, lsl #2", 0x8b000800),
  addLow: form("add x<d>, x<n>, #<imm12>", 0x91000000),
  addHigh: form("add x<d>, x<n>, #<imm12>, lsl #12", 0x91400000),
  sub: form("sub x<d>, x<n>, x<m>", 0xcb000000),
  subLow: form("sub x<d>, x<n>, #<imm12>", 0xd1000000),
  subHigh: form("sub x<d>, x<n>, #<imm12>, lsl #12", 0xd1400000),
  subs: form("subs x<d>, x<n>, #<imm12>", 0xf1000000),
  cmp: form("subs xzr, x<n>, x<m>", 0xeb00001f),
  mul: form("madd x<d>, x<n>, x<m>, xzr", 0x9b007c00),
  asr: form("sbfm x<d>, x<n>, #<bits64>, #63", 0x9340fc00),
  "csel.lt": form("csel x<d>, x<n>, x<m>, lt", 0x9a80b000),
  "csel.gt": form("csel x<d>, x<n>, x<m>, gt", 0x9a80c000),
  mov: form("orr x<d>, xzr, x<m>", 0xaa0003e0),
  movz: form("movz x<d>, #<imm16>", 0xd2800000),
  movn: form("movn x<d>, #<imm16>", 0x92800000),
  movk: form("movk x<d>, #<imm16>, lsl #<half>", 0xf2800000),
  adrp: form("adrp x<d>, <page>", 0x90000000),
  b: form("b <far>", 0x14000000),
  "b.eq": form("b.eq <near>", 0x54000000),
  "b.ne": form("b.ne <near>", 0x54000001),
  "b.ge": form("b.ge <near>", 0x5400000a),
  "b.lt": form("b.lt <near>", 0x5400000b),
  "b.gt": form("b.gt <near>", 0x5400000c),
  "b.le": form("b.le <near>", 0x5400000d),
  br: form("br x<n>", 0xd61f0000),
  ret: form("ret", 0xd65f03c0),
  isb: form("isb", 0xd5033fdf),
  nop: form("hint #0", 0xd503201f),

  literal: form("ldr q<d>, <near>", 0x9c000000),
  zero: form("movi v<d>.2d, #0", 0x6f00e400),
  dup: form("dup v<d>.4s, w<n>", 0x4e040c00),
  umov: form("umov w<d>, v<n>.s[<element>]", 0x0e043c00),
  "ld1r.1": form("ld1r {v<d>.16b}, [x<n>]", 0x4d40c000),
  "ld1r.2": form("ld1r {v<d>.8h}, [x<n>]", 0x4d40c400),
  "ld1r.4": form("ld1r {v<d>.4s}, [x<n>]", 0x4d40c800),
  "ld1r.8": form("ld1r {v<d>.2d}, [x<n>]", 0x4d40cc00),
  "ld1.1": form("ld1 {v<d>.b}[<lane1>], [x<n>]", 0x0d400000),
  "ld1.2": form("ld1 {v<d>.h}[<lane2>], [x<n>]", 0x0d404000),
  "ld1.4": form("ld1 {v<d>.s}[<lane4>], [x<n>]", 0x0d408000),
  "st1.1": form("st1 {v<d>.b}[<lane1>], [x<n>]", 0x0d000000),
  "st1.2": form("st1 {v<d>.h}[<lane2>], [x<n>]", 0x0d004000),
  "st1.4": form("st1 {v<d>.s}[<lane4>], [x<n>]", 0x0d008000),

  fadd: three("fadd", 0x4e20d400),
  fsub: three("fsub", 0x4ea0d400),
  fmul: three("fmul", 0x6e20dc00),
  "fmul.element": form("fmul v<d>.4s, v<n>.4s, v<m>.s[<index>]", 0x4f809000),
  fdiv: three("fdiv", 0x6e20fc00),
  fmin: three("fmin", 0x4ea0f400),
  fmax: three("fmax", 0x4e20f400),
  fmla: three("fmla", 0x4e20cc00),
  "fmla.element": form("fmla v<d>.4s, v<n>.4s, v<m>.s[<index>]", 0x4f801000),
  fcmeq: three("fcmeq", 0x4e20e400),
  fcmge: three("fcmge", 0x6e20e400),
  fcmgt: three("fcmgt", 0x6ea0e400),
  fsqrt: two("fsqrt", 0x6ea1f800),
  frintn: two("frintn", 0x4e218800),
  frintm: two("frintm", 0x4e219800),
  frintp: two("frintp", 0x4ea18800),
  frintz: two("frintz", 0x4ea19800),
  scvtf: two("scvtf", 0x4e21d800),
  fcvtns: two("fcvtns", 0x4e21a800),
  fcvtl: two("fcvtl", 0x0e217800, "4s", "4h"),
  fcvtn: two("fcvtn", 0x0e216800, "4h", "4s"),

  "add.4s": three("add", 0x4ea08400),
  "add.8h": three("add", 0x4e608400, "8h"),
  "sub.4s": three("sub", 0x6ea08400),
  "mul.4s": three("mul", 0x4ea09c00),
  mla: three("mla", 0x4ea09400),
  smin: three("smin", 0x4ea06c00),
  smax: three("smax", 0x4ea06400),
  cmeq: three("cmeq", 0x6ea08c00),
  cmgt: three("cmgt", 0x4ea03400),
  abs: two("abs", 0x4ea0b800),
  "addp.4s": three("addp", 0x4ea0bc00),
  "addp.8h": three("addp", 0x4e60bc00, "8h"),
  sadalp: two("sadalp", 0x4e606800, "4s", "8h"),
  "smull.4s": three("smull", 0x0e60c000, "4s", "4h"),
  "smull2.4s": three("smull2", 0x4e60c000, "4s", "8h"),
  "smull.8h": three("smull", 0x0e20c000, "8h", "8b"),
  "smull2.8h": three("smull2", 0x4e20c000, "8h", "16b"),
  sdot: three("sdot", 0x4e809400, "4s", "16b"),
  "sdot.element": form("sdot v<d>.4s, v<n>.16b, v<m>.4b[<index>]", 0x4f80e000),
  smmla: three("smmla", 0x4e80a400, "4s", "16b"),
  "shl.4s": form("shl v<d>.4s, v<n>.4s, #<bits32>", 0x4f205400),
  "shl.8h": form("shl v<d>.8h, v<n>.8h, #<bits16>", 0x4f105400),
  "ushr.4s": form("ushr v<d>.4s, v<n>.4s, #<right32>", 0x6f200400),
  "sshr.4s": form("sshr v<d>.4s, v<n>.4s, #<right32>", 0x4f200400),
  "sshr.8h": form("sshr v<d>.8h, v<n>.8h, #<right16>", 0x4f100400),
  "sxtl.4s": form("sshll v<d>.4s, v<n>.4h, #0", 0x0f10a400),
  "sxtl.8h": form("sshll v<d>.8h, v<n>.8b, #0", 0x0f08a400),
  "uxtl.4s": form("ushll v<d>.4s, v<n>.4h, #0", 0x2f10a400),
  "uxtl.8h": form("ushll v<d>.8h, v<n>.8b, #0", 0x2f08a400),
  "xtn.4h": two("xtn", 0x0e612800, "4h", "4s"),
  "xtn.8b": two("xtn", 0x0e212800, "8b", "8h"),

  "fadd.2d": three("fadd", 0x4e60d400, "2d"),
  "fsub.2d": three("fsub", 0x4ee0d400, "2d"),
  "fmul.2d": three("fmul", 0x6e60dc00, "2d"),
  "fdiv.2d": three("fdiv", 0x6e60fc00, "2d"),
  "fmin.2d": three("fmin", 0x4ee0f400, "2d"),
  "fmax.2d": three("fmax", 0x4e60f400, "2d"),
  "fmla.2d": three("fmla", 0x4e60cc00, "2d"),
  "fcmeq.2d": three("fcmeq", 0x4e60e400, "2d"),
  "fcmge.2d": three("fcmge", 0x6e60e400, "2d"),
  "fcmgt.2d": three("fcmgt", 0x6ee0e400, "2d"),
  "fsqrt.2d": two("fsqrt", 0x6ee1f800, "2d"),
  "frintn.2d": two("frintn", 0x4e618800, "2d"),
  "frintm.2d": two("frintm", 0x4e619800, "2d"),
  "frintp.2d": two("frintp", 0x4ee18800, "2d"),
  "frintz.2d": two("frintz", 0x4ee19800, "2d"),
  "cmeq.2d": three("cmeq", 0x6ee08c00, "2d"),
  "cmgt.2d": three("cmgt", 0x4ee03400, "2d"),
  "add.2d": three("add", 0x4ee08400, "2d"),
  "sub.2d": three("sub", 0x6ee08400, "2d"),
  "shl.2d": form("shl v<d>.2d, v<n>.2d, #<bits64>", 0x4f405400),
  "ushr.2d": form("ushr v<d>.2d, v<n>.2d, #<right64>", 0x6f400400),
  "umull.2d": three("umull", 0x2ea0c000, "2d", "2s"),
  "sxtl.2d": form("sshll v<d>.2d, v<n>.2s, #0", 0x0f20a400),
  "xtn.2s": two("xtn", 0x0ea12800, "2s", "2d"),
  "fcvtl.2d": two("fcvtl", 0x0e617800, "2d", "2s"),
  "fcvtn.2s": two("fcvtn", 0x0e616800, "2s", "2d"),

  and: three("and", 0x4e201c00, "16b"),
  orr: three("orr", 0x4ea01c00, "16b"),
  eor: three("eor", 0x6e201c00, "16b"),
  not: two("not", 0x6e205800, "16b"),
  bsl: three("bsl", 0x6e601c00, "16b"),
  bit: three("bit", 0x6ea01c00, "16b"),
  bif: three("bif", 0x6ee01c00, "16b"),
  tbl: form("tbl v<d>.16b, {v<n>.16b}, v<m>.16b", 0x4e000000),
  ext: form("ext v<d>.16b, v<n>.16b, v<m>.16b, #8", 0x6e004000),
  rev64: two("rev64", 0x4ea00800),
  "uzp1.4s": three("uzp1", 0x4e801800),
  "zip1.4s": three("zip1", 0x4e803800),
  "zip2.4s": three("zip2", 0x4e807800),
  "zip1.2d": three("zip1", 0x4ec03800, "2d"),
  "zip2.2d": three("zip2", 0x4ec07800, "2d"),
};

/** A load or a store has one form for a multiple of its size, and one for any small offset. */
function access(start: string, bytes: number, unscaled: number): readonly [Form, Form] {
  return [
    form(`${start}, [x<n>, #<scaled${bytes}>]`, unscaled + 0x01000000),
    form(`${start.replace(/^(ld|st|prf)/, "$1u")}, [x<n>, #<unscaled>]`, unscaled),
  ];
}

/** The forms named by a size in bytes move the low part of a vector register. Loading zeroes the rest. */
export const ACCESSES = {
  "ldr.x": access("ldr x<d>", 8, 0xf8400000),
  "str.x": access("str x<d>", 8, 0xf8000000),
  ldrsw: access("ldrsw x<d>", 4, 0xb8800000),
  ldrb: access("ldrb w<d>", 1, 0x38400000),
  "str.w": access("str w<d>", 4, 0xb8000000),
  prfm: access("prfm pldl1keep", 8, 0xf8800000),
  "ldr.4": access("ldr s<d>", 4, 0xbc400000),
  "ldr.8": access("ldr d<d>", 8, 0xfc400000),
  "ldr.16": access("ldr q<d>", 16, 0x3cc00000),
  "str.1": access("str b<d>", 1, 0x3c000000),
  "str.2": access("str h<d>", 2, 0x7c000000),
  "str.4": access("str s<d>", 4, 0xbc000000),
  "str.8": access("str d<d>", 8, 0xfc000000),
  "str.16": access("str q<d>", 16, 0x3c800000),
};

export type FormName = keyof typeof FORMS;
export type AccessName = keyof typeof ACCESSES;
