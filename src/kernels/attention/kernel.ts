/** Fused attention: each block of keys and values is used by all of a call's rows, a tile at a time, and then let go. */

import type { DType } from "../../dtypes/layout.js";
import { at, type Emitter, isFloatElement, type Word } from "../language/emitter.js";
import { ceilDiv, pointerLoop } from "../loops.js";
import type { Kernel } from "../task.js";
import { argument, type Block, type Context } from "./context.js";
import { decoded } from "./decode.js";
import { BLOCK, type Design, layOut } from "./design.js";
import { directProducts } from "./direct.js";
import { finishRows, firstRow, startRows } from "./rows.js";
import { weighScores } from "./softmax.js";
import { stagedProducts } from "./staged.js";

export function attentionKernel(design: Design): Kernel {
  return {
    key: `attention ${Object.values(design).join()}`,
    emit(k) {
      const context = { k, design, layout: layOut(k.target, design) };
      const end = startRows(context, liveLength(k));
      pointerLoop(k, ceilDiv(k, end, BLOCK), [[k.word.of(0), BLOCK]], ([firstKey]) =>
        attendToBlock(context, firstKey, end),
      );
      finishRows(context);
    },
  };
}

function liveLength(k: Emitter): Word {
  const length = k.word.load(at(argument(k, "length")));
  k.when([length, "lt", 0], () => k.fail(length));
  k.when([length, "gt", argument(k, "capacity")], () => k.fail(length));
  return length;
}

function attendToBlock(context: Context, firstKey: Word, end: Word): void {
  const { k, design, layout } = context;
  const keysBefore = (limit: Word): Word => k.word.min(k.word.sub(limit, firstKey), BLOCK);
  const live = keysBefore(end);
  const nextLive = keysBefore(k.word.sub(end, live));
  const locate = (operand: "k" | "v", type: DType, size: number, room: number): Block => {
    const step = argument(k, `${operand}Step`);
    const start = k.word.add(argument(k, operand), k.word.mul(firstKey, step));
    const rows = { size, start, step, ahead: k.word.mul(nextLive, step) };
    return isFloatElement(type) ? { ...rows, element: type } : decoded(k, type, rows, live, room);
  };
  const keys = locate("k", design.keyType, design.depth, layout.scratch.decodedKeys);
  const values = locate("v", design.valueType, design.width, layout.scratch.decodedValues);
  const products = design.staged ? stagedProducts(context, keys, values, live) : directProducts(context, keys, values);

  pointerLoop(k, argument(k, "tiles"), [[firstRow(context), design.tileRows * layout.row.bytes]], ([tile]) => {
    const lastRow = (design.tileRows - 1) * layout.row.bytes;
    const count = keysBefore(k.word.load(at(tile, lastRow + layout.row.limit)));
    k.when([count, "gt", 0], () => {
      products.score(tile, count);
      weighScores(context, tile, firstKey);
      products.mix(tile, count);
    });
  });
}
