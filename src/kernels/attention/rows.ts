/** The start and the end of each row's time in scratch. */
import { type Access, type Address, at, type Emitter, type Floats, type Word } from "../language/emitter.js";
import { type Induction, pointerLoop, vectorLoop } from "../loops.js";
import { reduceLanes } from "../math.js";
import { argument, type Context, floatArgument, prefetch, vectorBytes } from "./context.js";
import { weightOf } from "./weight.js";

/** Being finite, this keeps a row whose scores are all -Infinity from subtracting one infinity from another. */
const LOWEST_FLOAT = -(2 - 2 ** -23) * 2 ** 127;
const PIECE_VECTORS = 8;
/** One head's queries lie too far apart for the processor to foresee. */
const QUERIES_AHEAD = 4;

export function firstRow({ k, layout }: Context): Word {
  return k.word.add(k.scratch, layout.scratch.bytes);
}

/** Where this row's part of an operand starts. */
export function rowPointer({ k, layout }: Context, row: Word, operand: "q" | "mask" | "out"): Word {
  const byQuery = k.word.mul(k.word.load(at(row, layout.row.query)), argument(k, `${operand}QueryStep`));
  const byHead = k.word.mul(k.word.load(at(row, layout.row.head)), argument(k, `${operand}HeadStep`));
  return k.word.add(k.word.add(byQuery, byHead), argument(k, operand));
}

/** One head's value of an operand, in every lane. */
export function ofHead(k: Emitter, operand: "maskScales" | "sinks", head: Word): Floats {
  return k.f32.broadcast("f32", at(k.word.add(argument(k, operand), k.word.mul(head, argument(k, `${operand}Step`)))));
}

/** Copies of the last row fill up the last tile. Gives the most keys that any row sees, which may be negative. */
export function startRows(context: Context, length: Word): Word {
  const { k, design, layout } = context;
  const [query, head, left] = [argument(k, "firstQuery"), argument(k, "firstHead"), argument(k, "rows")];
  const limit = (): Word =>
    k.word.add(k.word.add(k.word.mul(query, argument(k, "limitStep")), argument(k, "firstLimit")), length);

  pointerLoop(
    k,
    k.word.mul(argument(k, "tiles"), design.tileRows),
    [[firstRow(context), layout.row.bytes]],
    ([row]) => {
      k.word.store(at(row, layout.row.query), query);
      k.word.store(at(row, layout.row.head), head);
      k.word.store(at(row, layout.row.limit), limit());
      scaleQuery(context, row);
      startSums(context, row, head);
      k.when([left, "gt", 1], () => {
        k.word.advance(left, -1);
        k.word.advance(head, 1);
        k.when([head, "eq", argument(k, "groupHeads")], () => {
          k.set(head, 0);
          k.word.advance(query, 1);
        });
      });
    },
  );
  return limit();
}

/** Covers a row's query or its mixture, in scratch and in the operand. */
function alongRow(
  context: Context,
  row: Word,
  operand: "q" | "out",
  body: (inRow: Address, inOperand: Address, access: Access) => void,
): void {
  const { k, design, layout } = context;
  const [size, offset] = operand === "q" ? [design.depth, layout.row.q] : [design.width, layout.row.mixed];
  const bytes = vectorBytes(k);
  const walks = [row, rowPointer(context, row, operand)].map((start): Induction => [start, PIECE_VECTORS * bytes]);
  const ahead = k.word.mul(argument(k, `${operand}QueryStep`), design.staged ? QUERIES_AHEAD : 0);
  vectorLoop(k, size, PIECE_VECTORS, walks, ([inRow, inOperand], vectors) => {
    prefetch(k, { element: "f32", ahead }, inOperand, vectors.length);
    for (const [i, access] of vectors.entries()) body(at(inRow, offset + i * bytes), at(inOperand, i * bytes), access);
  });
}

function scaleQuery(context: Context, row: Word): void {
  const { f32 } = context.k;
  const scale = floatArgument(context.k, "scale");
  alongRow(context, row, "q", (scaled, given, access) =>
    f32.store("f32", scaled, f32.mul(scale, f32.load("f32", given, access))),
  );
}

function startSums(context: Context, row: Word, head: Word): void {
  const { k, design, layout } = context;
  const { f32 } = k;
  const zero = f32.of(0);
  alongRow(context, row, "out", (mixed) => f32.store("f32", mixed, zero));

  const sink = design.hasSinks ? ofHead(k, "sinks", head) : undefined;
  const largest = sink ? f32.max(LOWEST_FLOAT, sink) : f32.of(LOWEST_FLOAT);
  f32.store("f32", at(row, layout.row.largest), largest);
  f32.store("f32", at(row, layout.row.total), zero);
  if (sink) f32.store("f32", at(row, layout.row.total), weightOf(k, f32.sub(sink, largest)), { lanes: 1 });
}

export function finishRows(context: Context): void {
  const { k, layout } = context;
  const { f32 } = k;
  pointerLoop(k, argument(k, "rows"), [[firstRow(context), layout.row.bytes]], ([row]) => {
    const total = reduceLanes(k, f32.load("f32", at(row, layout.row.total)), f32.add);
    const isEmpty = f32.compare(total, "eq", 0);
    const inverse = f32.div(1, total);
    alongRow(context, row, "out", (mixed, out, access) =>
      f32.store("f32", out, f32.select(isEmpty, 0, f32.mul(inverse, f32.load("f32", mixed))), access),
    );
  });
}
