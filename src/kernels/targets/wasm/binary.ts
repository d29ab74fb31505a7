/** The parts of WebAssembly's binary format that kernels use. */
export type Bytes = readonly number[];

export const I32 = 0x7f;
export const V128 = 0x7b;
const VOID = 0x40;
const MAXIMUM_PAGES = 65536;

/** LEB128, as is `signed`. */
export function unsigned(value: number): number[] {
  const rest = Math.floor(value / 128);
  return rest === 0 ? [value] : [(value % 128) + 128, ...unsigned(rest)];
}

function signed(value: number): number[] {
  const rest = Math.floor(value / 128);
  const bits = value - rest * 128;
  return rest === (bits < 64 ? 0 : -1) ? [bits] : [bits + 128, ...signed(rest)];
}

export const simd = (opcode: number): Bytes => [0xfd, ...unsigned(opcode)];

export const OP = {
  loop: [0x03, VOID],
  if: [0x04, VOID],
  else: [0x05],
  end: [0x0b],
  continueIf: [0x0d, 0],
  return: [0x0f],
  select: [0x1b],
  localGet: (index: number): Bytes => [0x20, ...unsigned(index)],
  localSet: (index: number): Bytes => [0x21, ...unsigned(index)],
  /** Where the module's own bytes lie in memory. */
  moduleAddress: [0x23, 0],
  load: [0x28],
  loadByte: [0x2d],
  store: [0x36],
  /** Wraps to 32 bits, so an address beyond 2 GiB keeps its unsigned meaning. */
  const: (value: number): Bytes => [0x41, ...signed(value - 2 ** 32 * Math.floor(value / 2 ** 32 + 0.5))],
  eq: [0x46],
  ne: [0x47],
  lt: [0x48],
  gt: [0x4a],
  le: [0x4c],
  ge: [0x4e],
  add: [0x6a],
  sub: [0x6b],
  mul: [0x6c],
  shiftRightSigned: [0x75],
  vectorLoad: simd(0x00),
  vectorStore: simd(0x0b),
  vectorConst: (lanes: Int32Array): Bytes => [...simd(0x0c), ...new Uint8Array(lanes.buffer)],
  shuffle: (bytes: Bytes): Bytes => [...simd(0x0d), ...bytes],
  allLanesTrue: simd(0xa3),
} as const;

const sized = (bytes: Bytes): Bytes => unsigned(bytes.length).concat(bytes);
const list = (items: readonly Bytes[]): Bytes => unsigned(items.length).concat(...items);
const name = (text: string): Bytes => sized([...text].map((letter) => letter.charCodeAt(0)));
const section = (id: number, items: readonly Bytes[]): Bytes => [id].concat(sized(list(items)));

interface ModuleContents {
  readonly importsMemory: boolean;
  /** The locals that follow the two parameters. */
  readonly locals: readonly (readonly [count: number, type: number])[];
  readonly code: Bytes;
  /** Constant data. A module that has any imports `env.address`, the address of its own bytes in memory. */
  readonly data?: Bytes;
}

/** Where in a module its data start. */
export const DATA_OFFSET = 16;

/** A custom section, with a size of fixed width and a one-letter name so that the data start at `DATA_OFFSET`. */
function dataSection(data: Bytes): Bytes {
  const contents = name("d").concat(data);
  const digit = (index: number): number => Math.floor(contents.length / 128 ** index) % 128;
  return [0, ...[0, 1, 2, 3].map((index) => digit(index) + 128), digit(4)].concat(contents);
}

/** A module that exports one function, `kernel(i32, i32) -> i32`. */
export function encodeModule({ importsMemory, locals, code, data = [] }: ModuleContents): Uint8Array<ArrayBuffer> {
  const magicAndVersion = [0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
  const signature = [0x60, ...sized([I32, I32]), ...sized([I32])];
  const sharedMemory = [...name("env"), ...name("memory"), 0x02, 0x03, 1, ...unsigned(MAXIMUM_PAGES)];
  const address = [...name("env"), ...name("address"), 0x03, I32, 0];
  const hasData = data.length > 0;
  const body = list(locals.map(([count, type]) => [...unsigned(count), type])).concat(code, OP.end);
  return new Uint8Array(
    magicAndVersion.concat(
      hasData ? dataSection(data) : [],
      section(1, [signature]),
      section(2, [...(importsMemory ? [sharedMemory] : []), ...(hasData ? [address] : [])]),
      section(3, [[0]]),
      section(7, [[...name("kernel"), 0x00, 0]]),
      section(10, [sized(body)]),
    ),
  );
}
