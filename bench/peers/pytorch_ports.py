"""Runs the PyTorch side of the ports in ../ports, whose code sees this module's names."""

import ast
import functools
import importlib
import textwrap

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

TYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i64": torch.int64,
    "index": torch.int64,
    "bool": torch.bool,
}


@functools.cache
def modeling(family):
    """transformers' code for a family of models."""
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def function_of(code, parameters):
    """It returns the value of the code's last line."""
    module = ast.parse(f"def work({', '.join(parameters)}):\n{textwrap.indent(textwrap.dedent(code), ' ')}")
    body = module.body[0].body
    body[-1] = ast.Return(body[-1].value)
    scope = dict(globals())
    exec(compile(ast.fix_missing_locations(module), "<port>", "exec"), scope)
    return scope["work"]


def listed(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def way(step, code, tensor):
    inputs = {
        name: tensor(each["values"]).to(TYPES[each["type"]]).requires_grad_(each.get("isTrained", False))
        for name, each in step["inputs"].items()
    }
    parameters = [each for each in inputs.values() if each.requires_grad]
    if "layer" in step:
        layer = inputs["layer"] = eval(step["layer"]["code"])
        ours = {name: tensor(each) for name, each in step["layer"]["parameters"].items()}
        assert ours.keys() == dict(layer.named_parameters()).keys(), f"our layer has {list(ours)}"
        layer.load_state_dict(ours, strict=False)
        parameters += map(layer.get_parameter, ours)
    work = functools.partial(function_of(code, inputs), **inputs)
    decode = function_of(step.get("decode", "results"), ["results"])

    def infer():
        with torch.inference_mode():
            results = listed(work())
        return lambda: listed(decode(results))

    if not parameters:
        return infer
    cotangent = tensor(step["cotangent"])

    def differentiate():
        results = listed(work())
        gradients = torch.autograd.grad(results[0], parameters, cotangent)
        return lambda: [*listed(decode(results)), *gradients]

    if "adamW" not in step:
        return differentiate
    optimizer = torch.optim.AdamW(parameters, step["adamW"]["learningRate"], eps=step["adamW"]["eps"], fused=True)
    starts = [each.detach().clone() for each in parameters]

    def train():
        results = listed(work())
        optimizer.zero_grad()
        results[0].backward(cotangent)
        optimizer.step()
        return lambda: [*listed(decode(results)), *(now - start for now, start in zip(parameters, starts))]

    return train


def ways(step, tensor):
    return {name: way(step, code, tensor) for name, code in step["ways"].items()}
