"""What PyTorch computes for the gradients family. See op_fixture.py."""

import torch
import torch.nn.functional as F

from op_fixture import CUBE, gradient_of, op, save
from op_fixture import normal as r

op("grad of arithmetic", gradient_of(lambda a, b: a**3 * b / (a * a + 1)), [r(2, 3), r(3)])
op("grad of activations", gradient_of(lambda x: x.tanh() + x.sigmoid() + F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh")), CUBE)
op("grad of a product", gradient_of(lambda a, b: (a @ b).sin()), [r(2, 3, 4), r(4, 2)])
op("grad of softmax", gradient_of(lambda x: x.softmax(-1) + x.log_softmax(1) + x.logsumexp(0)), CUBE)
op("stopGradient", lambda a, b: a * (a * b).detach(), [r(2, 3), r(3)])
op("customGradient", lambda a, b: (a * b).round().detach() + (a * b - (a * b).detach()), [r(2, 3, scale=3), r(2, 3)])

save()
