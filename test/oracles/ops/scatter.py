"""What PyTorch computes for the scatter family: indexing along any axis. See op_fixture.py."""

import torch
from torch import float16 as f16, float64 as f64, int64 as i64

from op_fixture import CUBE, REPEATED, booleans, indices, integers, op, quantized, save
from op_fixture import normal as r


def distinct(axis, count, *shape):
    """Indices below `count` that do not repeat along the axis, since PyTorch's scatter leaves repeats undefined."""
    return lambda rng: torch.tensor(rng.random((*shape[:axis], count, *shape[axis + 1 :])).argsort(axis)).narrow(axis, 0, shape[axis]).int()


def narrow_scatter(x, values, axis, start, length):
    result = x.clone()
    result.narrow(axis, start, length).copy_(values)
    return result


op("unbind", lambda x: x.unbind()[1], CUBE, [r(3)])
op("unbind -1", lambda x: torch.cat(x.unbind(-1)[::-2]), CUBE)

for axis in 0, 1, -1:
    op(f"indexSelect {axis}", lambda x, at: x.index_select(axis, at), [r(4, 4, 4), REPEATED], [r(2, 3), indices(1, i64)], [r(2, 3), indices([])])
    op(f"narrow {axis}", lambda x, start: x.narrow(axis, start.long(), 2), *[[r(3, 4, 3), indices(start)] for start in (0, 1, -2, -3)])
    op(f"narrowScatter {axis}", lambda x, values, start: narrow_scatter(x, values, axis, int(start), 2), *[[r(3, 3, 3), r(*[2 if i == axis % 3 else 3 for i in range(3)]), indices(start)] for start in (1, -3)])
op("indexSelect 0", lambda x, at: x.index_select(0, at), *[[x, REPEATED] for x in (r(4), r(4, 3, dtype=f16), r(4, 2, dtype=f64), booleans(4, 3), quantized("q8_0", 4, 32))])
op("narrow 0", lambda x, start: x.narrow(0, start, 2), [r(5, dtype=f16), indices(3, i64)])
op("narrow of 64", lambda x, start: x.narrow(1, start.long(), 64), [r(2, 67), indices(3)], [r(1, 66, 2, dtype=f16), indices(-65)])
op("narrow at a number", lambda x: x.narrow(-1, -3, 2), CUBE)
op("narrowScatter at a number", lambda x, values: narrow_scatter(x, values, -1, -3, 2), CUBE + [r(3, 2)])
op("narrowScatter broadcast", lambda x, values, start: narrow_scatter(x, values, 1, int(start), 2), CUBE + [r(4), indices([1])], [r(2, 3, dtype=f16), r(), indices(0)])

for name, function in dict(scatter=torch.scatter, scatterAdd=torch.scatter_add).items():
    at = distinct if name == "scatter" else lambda _, count, *shape: integers(0, count, *shape)
    op(name + " 0", lambda x, i, v: function(x, 0, i.long(), v), [r(5), at(0, 5, 3), r(3)], [r(4, 9), at(0, 4, 3, 9), r(3, 9)], [r(3, 2), integers(0, 1, 0, 2), r(0, 2)])
    op(name + " 0", lambda x, i, v: function(x, 0, i.long(), v), *[[make(4, 3), at(0, 4, 2, 3), make(2, 3)] for make in (booleans, lambda *s: integers(-9, 9, *s), lambda *s: r(*s, dtype=f64))])
    op(name + " 1", lambda x, i, v: function(x, 1, i.long(), v), CUBE + [at(1, 3, 2, 2, 4), r(2, 2, 4)], [r(3, 5), at(1, 5, 3, 4), r(3, 4)])
    op(name + " of rows", lambda x, i, v: function(x, 1, i.long()[..., None].expand_as(v), v), [r(2, 4, 9), at(1, 4, 2, 3), r(2, 3, 9)])
    # PyTorch has no gradient where the values are larger than the indices, so they are cropped here.
    op(name + " 1", lambda x, i, v: function(x, 1, i.long(), v[:1, :2, :3]), CUBE + [at(1, 3, 1, 2, 3), r(2, 3, 5)])
op("scatterAdd 1", lambda x, i, v: x.scatter_add(1, i, v), [r(2, 3), integers(0, 3, 2, 35, dtype=i64), r(2, 35)])
op("gather of rows", lambda x, i: x.gather(0, i.long()[..., None].expand(-1, -1, 3)), CUBE + [integers(0, 2, 5, 2)])
op("scatter number", lambda x, i: x.scatter(-1, i.long(), -2.5), *[[x, integers(0, 4, 3, 2)] for x in (r(3, 4), r(3, 4, dtype=f16), integers(0, 9, 3, 4))])

save()
