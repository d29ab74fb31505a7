import fc from "fast-check";
import { expect, test } from "vitest";
import { Batches, readInBatches } from "../../src/formats/transformers/json-batches.js";
import { type GgufStrings, MergeTable, PieceTable } from "../../src/formats/transformers/pieces.js";

function ggufStrings(strings: readonly (string | readonly number[])[]): GgufStrings {
  const parts = strings.flatMap((each) => {
    const bytes = typeof each === "string" ? Buffer.from(each) : Buffer.from(each);
    return [new Uint8Array(BigUint64Array.of(BigInt(bytes.length)).buffer), bytes];
  });
  return { items: Buffer.concat(parts), count: strings.length };
}

test("GGUF's pieces are what TextDecoder makes of them, valid or not", async () => {
  const edges = [0, 0x41, 0x80, 0x90, 0x9f, 0xa0, 0xbb, 0xbf, 0xc1, 0xc2, 0xdf, 0xe0, 0xed, 0xef, 0xf0, 0xf4];
  const strings = fc.sample(fc.array(fc.constantFrom(...edges), { maxLength: 4 }), { seed: 1, numRuns: 5000 });
  strings.push([0xef, 0xbb, 0xbf, 0x41], Array(300).fill(0x41));
  const pieces = strings.map((bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes)));
  const ids = new Map(pieces.map((piece, id) => [piece, id]));
  const table = await PieceTable.fromGguf(ggufStrings(strings));
  expect(pieces.map((_, index) => table.pieceAt(index))).toEqual(pieces);
  expect(pieces.map((piece) => table.get(piece))).toEqual(pieces.map((piece) => ids.get(piece)));
  expect([table.get("B"), table.longest, table.hidden]).toEqual([undefined, 300, pieces.length - ids.size]);
});

test("a table that grows keeps the last id of every piece", () => {
  const entries = Array.from({ length: 300 }, (_, i) => [`🦙${i % 200}`, 3 * i] as const);
  const table = new PieceTable(1);
  for (const [piece, id] of entries) table.add(piece, id);
  const ids = new Map<string, number>(entries);
  expect([...ids.keys()].map((piece) => table.get(piece))).toEqual([...ids.values()]);
  expect([table.toMap(), table.hidden]).toEqual([ids, 100]);
});

test.each([
  ["first", 0],
  ["last", 2],
] as const)("a repeated merge can keep its %s rank", async (keeps, rank) => {
  const table = await PieceTable.fromGguf(ggufStrings(["éab", "b"]));
  const merges = new MergeTable(table, keeps, 0);
  expect(await table.rankGgufMerges(ggufStrings(["é ab", "éa b", "é ab", "b", "", "é b"]), merges)).toBe(5);
  expect([1, 2, 3].map((split) => merges.rankOf(table.indexOf("éa", "b"), split))).toEqual([rank, 1, undefined]);
});

/** Undefined if the text is left to an ordinary parser. */
const parseInBatches = (text: string): Promise<unknown> =>
  readInBatches(
    new TextEncoder().encode(text),
    () => undefined,
    async (json) => (JSON.stringify(json) ? json : undefined),
  );

const tokens = Array.from({ length: 5000 }, (_, i) => `${i}${['"', "\\", '",', "]", "\n", ""][i % 6]}`);

test.each([
  { vocab: Object.fromEntries(tokens.map((token, id) => [token, id])), merges: tokens },
  { vocab: tokens.map((token, id) => [token, -id / 7e9]), merges: tokens.map((token) => [token, token]) },
])("a tokenizer.json in batches has the content that JSON.parse gives it, %#", async (model) => {
  const text = JSON.stringify({ other: { vocab: ["a", "b"] }, model }, null, 1);
  const json = (await parseInBatches(text)) as { model: Record<string, Batches> };
  expect([json.model.vocab, json.model.merges].map((each) => each instanceof Batches && [...each].length)).toEqual([
    3, 3,
  ]);
  expect(JSON.stringify(json)).toBe(JSON.stringify(JSON.parse(text)));
});

test.each([
  '{"model":{"vocab":{"a":1,}}}',
  '{"model":{"vocab":{"a":01,"b":2}}}',
  '{"model":{"merges":["\\x","b"]}}',
  '{"model":{"merges":["a","b"',
  '{"model":{"merges":["a","b"],"merges":["c"]}}',
  '{"model":{"merges":["a","b"]},"model":{"merges":["c"]}}',
])("%s is left to an ordinary parser", async (text) => expect(await parseInBatches(text)).toBeUndefined());
