"""What PyTorch computes for the indexing family. See op_fixture.py."""

import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, int64 as i64

from op_fixture import PER_ITEM, REPEATED, indices, integers, op, quantized, save
from op_fixture import normal as r


def batched(table, rows):
    """The index for `[batch, rows, width]` at `[batch, count]` or `[count]`."""
    return (rows.long(),) if table.dim() == 2 else (torch.arange(len(table))[:, None], rows.long())


def with_rows(table, rows, values):
    """One row at a time, since PyTorch leaves repeated indices undefined."""
    result = table.clone()
    values = values.expand(*table.shape[:-2], rows.shape[-1], table.shape[-1])
    for i in range(rows.shape[-1]):
        result[batched(table, rows[..., i : i + 1])] = values[..., i : i + 1, :].to(table.dtype)
    return result


LOOKUPS = [[r(4, 3), REPEATED], [r(3, 9), PER_ITEM], [r(2, 3, 2), PER_ITEM], [r(2, 4, 2), REPEATED], [r(3, 2), indices([])], [r(3, 2), indices(1, i64)]]
op("getRows", lambda table, rows: table[batched(table, rows)], *LOOKUPS, [integers(0, 9, 4, 2), REPEATED])
op("getRows", lambda table, rows: table.float()[rows], *[[table, REPEATED] for table in (r(4, 3, dtype=f16), r(4, 3, dtype=bf16), quantized("q8_0", 4, 32), quantized("q4_0", 9, 32))])
UPDATES = [[r(4, 3), REPEATED, r(5, 3)], [r(2, 3, 2), PER_ITEM, r(2, 3, 2)], [r(2, 4, 2), REPEATED, r(2)], [r(3, 2), indices([]), r(0, 2)]]
op("withRows", with_rows, *UPDATES, [r(4, 3, dtype=f16), REPEATED, r(5, 3)])
op("withRowsAdded", lambda table, rows, values: table.index_put(batched(table, rows), values, accumulate=True), *UPDATES)
op("gather", lambda x, at: x.gather(1, at.long()), [r(2, 3, 4), integers(0, 3, 2, 5, 3)], [r(3, 4, dtype=f16), integers(0, 4, 3, 2, dtype=i64)])
op("gather 0", lambda x, at: x.gather(0, at.long()), [r(4), REPEATED], [integers(0, 9, 3, 3), PER_ITEM])
op("getRows", lambda table, rows: table[rows], [r(5, 2), integers(0, 5, 3, 11, dtype=i64)])
op("oneHot", lambda x: F.one_hot(x.long(), 4).int(), [REPEATED], [PER_ITEM], [indices(2, i64)], [indices([])])

save()
