"""PyTorch's side of the benchmark, which pytorch.ts drives.

Each kind of step gives its ways by name. A way is a function that does the work once, and returns a function that
gives the results, so that reading them is not timed.
"""

import copy
import functools
import json
import os
import sys
import time
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pytorch_ports

# torchvision tries to import a package called pytorch, and must not find this file.
sys.path.remove(os.path.dirname(os.path.realpath(__file__)))


def tensor(spec):
    values = np.fromfile(spec["bytes"], {"f32": np.float32, "i32": np.int32}[spec["dtype"]])
    # The copy is aligned as PyTorch likes it.
    return torch.from_numpy(values).reshape(spec["shape"]).clone()


def inference(compute):
    def run():
        with torch.inference_mode():
            y = compute()
        return lambda: [y.to_dense()]

    return run


def linear(step):
    x, weight = tensor(step["x"]), tensor(step["weight"])
    rows, columns = len(x), len(weight)
    out, transposed = torch.empty(rows, columns), weight.t().contiguous()
    ways = {"mm": lambda: torch.mm(x, transposed, out=out)}
    if torch.backends.mkl.is_available():
        for_mkl = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
        ways["MKL, packed"] = lambda: torch.ops.mkl._mkl_linear(x, for_mkl, weight, None, rows)
    if torch.backends.mkldnn.is_available():
        for_dnn = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        ways["oneDNN, packed"] = lambda: torch.ops.mkldnn._linear_pointwise(x, for_dnn, None, "none", [], "")
    return {name: inference(way) for name, way in ways.items()}


def convolution(step):
    x, weight = tensor(step["x"]), tensor(step["weight"])
    stride, padding = [step["stride"]] * 2, [step["padding"]] * 2
    if x.dim() == 3:
        # As conv1d does itself. Only planes can be stored channels last.
        x, weight, stride[0], padding[0] = x.unsqueeze(2), weight.unsqueeze(2), 1, 0

    def way(x, weight):
        return inference(lambda: F.conv2d(x, weight, None, stride, padding))

    ways = {
        "plain": way(x, weight),
        "channels last": way(*(each.to(memory_format=torch.channels_last) for each in (x, weight))),
    }
    if torch.backends.mkldnn.is_available():
        packed = torch._C._nn.mkldnn_reorder_conv2d_weight(weight.to_mkldnn(), padding, stride, [1, 1], 1, x.shape)
        ways["oneDNN layout"] = way(x.to_mkldnn(), packed)
    return ways


OPTIMIZER_KINDS = ["fused", "foreach"]


def trainer(step, optimizer_kind, loss_of, layout=torch.contiguous_format):
    start = [tensor(each) for each in step["parameters"]]
    parameters = [each.to(memory_format=layout, copy=True) if each.dim() == 4 else each.clone() for each in start]
    for each in parameters:
        each.requires_grad_()
    settings = step["adamW"]
    optimizer = torch.optim.AdamW(parameters, settings["learningRate"], eps=settings["eps"], **{optimizer_kind: True})

    def run():
        loss = loss_of(parameters)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return lambda: [loss, *(now - before for now, before in zip(parameters, start))]

    return run


def classifier_loss(step):
    images, labels = tensor(step["images"]).unsqueeze(1), tensor(step["labels"]).long()
    masks = [tensor(step["firstMask"])]

    def loss_of(parameters):
        *convolutions, hidden, output = zip(parameters[::2], parameters[1::2])
        x = images / 255
        for weight, bias in convolutions:
            x = F.max_pool2d(F.conv2d(x, weight, bias, padding=1), 2).relu()
        x = F.linear(x.flatten(1), *hidden).relu_()
        x = x * masks.pop() if masks else F.dropout(x, step["dropout"])
        return F.cross_entropy(F.linear(x, *output), labels)

    return loss_of


def training(step):
    layouts = {"": torch.contiguous_format}
    if step["network"] == "cnn":
        layouts[", channels last"] = torch.channels_last
    return {
        kind + name: trainer(step, kind, classifier_loss(step), layout)
        for kind in OPTIMIZER_KINDS
        for name, layout in layouts.items()
    }


def gpt_loss(step, attention_kernel):
    tokens, targets = tensor(step["tokens"]).long(), tensor(step["targets"]).long()

    def loss_of(parameters):
        (embedding, positions), *blocks, last_norm, head = zip(parameters[::2], parameters[1::2])
        x = F.embedding(tokens, embedding) + positions
        width = x.shape[-1:]
        for first in range(0, len(blocks), 6):
            attention_norm, qkv, projection, mlp_norm, up, down = blocks[first : first + 6]
            parts = F.linear(F.layer_norm(x, width, *attention_norm), *qkv).chunk(3, -1)
            q, k, v = (each.unflatten(-1, (step["heads"], -1)).transpose(1, 2) for each in parts)
            with sdpa_kernel(attention_kernel):
                attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + F.linear(attended.transpose(1, 2).flatten(2), *projection)
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, width, *mlp_norm), *up)), *down)
        return F.cross_entropy(F.linear(F.layer_norm(x, width, *last_norm), *head).flatten(0, 1), targets.flatten())

    return loss_of


def gpt(step):
    kernels = {"flash attention": SDPBackend.FLASH_ATTENTION, "plain attention": SDPBackend.MATH}
    return {
        f"{kind}, {name}": trainer(step, kind, gpt_loss(step, kernel))
        for kind in OPTIMIZER_KINDS
        for name, kernel in kernels.items()
    }


class Wav2Vec2(torch.nn.Module):
    def __init__(self, repository):
        super().__init__()
        import transformers

        self.model = transformers.Wav2Vec2ForCTC.from_pretrained(repository)
        torch.nn.utils.parametrize.remove_parametrizations(self.model.wav2vec2.encoder.pos_conv_embed.conv, "weight")

    def forward(self, samples):
        return self.model(F.layer_norm(samples, samples.shape, eps=1e-7)[None]).logits


class MiniLM(torch.nn.Module):
    """For texts of one length, so without a mask."""

    def __init__(self, repository):
        super().__init__()
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        self.model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False)

    def forward(self, tokens):
        return F.normalize(self.model(tokens).last_hidden_state.mean(1))


class PackedLinear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach()), linear.bias

    def forward(self, x):
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def with_packed_linears(model):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, PackedLinear(child))
    return model


def resnet_forms(step):
    """Each has its batch norms folded into the convolutions."""
    import timm
    from torch.fx.experimental.optimization import fuse
    from torch.utils.mkldnn import to_mkldnn

    model = fuse(timm.create_model(f"hf_hub:{step['repository']}", pretrained=True).eval())
    x, last = tensor(step["input"]), torch.channels_last
    forms = {"plain": (model, x), "channels last": (copy.deepcopy(model).to(memory_format=last), x.to(memory_format=last))}
    if torch.backends.mkldnn.is_available():
        forms["oneDNN layout"] = to_mkldnn(copy.deepcopy(model)), x.to_mkldnn()
    return forms


def transformer_forms(step):
    if step["name"] == "MiniLM":
        model = MiniLM(step["repository"]).eval()
        x = model.tokenizer(step["input"], return_tensors="pt").input_ids
    else:
        model, x = Wav2Vec2(step["repository"]).eval(), tensor(step["input"])
    forms = {"plain": (model, x)}
    if torch.backends.mkldnn.is_available():
        forms["oneDNN, packed"] = with_packed_linears(model), x
    return forms


def network(step):
    forms = resnet_forms(step) if step["name"] == "ResNet-18" else transformer_forms(step)
    with torch.no_grad(), warnings.catch_warnings():
        # TorchScript is on its way out, but it is the one way to take Python out of the loop without a C++ compiler.
        warnings.simplefilter("ignore")
        from torch.jit._freeze import optimize_for_inference
        from torch.jit._trace import trace

        model, x = forms["plain"]
        script = optimize_for_inference(trace(model, x, check_trace=False))
        # It profiles its first runs.
        for _ in range(2):
            script(x)
        forms["TorchScript"] = script, x
    return {name: inference(functools.partial(model, x)) for name, (model, x) in forms.items()}


KINDS = {
    "linear": linear,
    "convolution": convolution,
    "training": training,
    "gpt": gpt,
    "network": network,
    "port": functools.partial(pytorch_ports.ways, tensor=tensor),
}


class Server:
    def __init__(self):
        self.ways, self.latest = {}, {}

    def version(self):
        return torch.__version__.split("+")[0]

    def prepare(self, step, threads):
        torch.set_num_threads(threads)
        self.ways = KINDS[step["op"]](step)
        return list(self.ways)

    def repeat(self, name, seconds):
        """Runs it at least once, and gives the mean seconds per run."""
        self.latest.pop(name, None)
        run, runs, start = self.ways[name], 0, time.perf_counter()
        while True:
            results = run()
            runs += 1
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                self.latest[name] = results
                return elapsed / runs
            # So that the next result can take this one's memory.
            del results

    def rest(self):
        """Waits until OpenMP's threads have stopped spinning."""
        for _ in range(50):
            before = time.process_time()
            time.sleep(0.01)
            if time.process_time() - before < 0.0025:
                return

    def results(self, name, folder):
        paths = []
        for i, result in enumerate(self.latest[name]()):
            dtype, suffix = (torch.float32, "f32") if result.dtype == torch.float32 else (torch.float64, "f64")
            paths.append(os.path.join(folder, f"{i}.{suffix}"))
            result.detach().to(dtype).contiguous().numpy().tofile(paths[-1])
        return paths

    def dispose(self, name):
        del self.ways[name], self.latest[name]


server = Server()
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(server, method)(*arguments)), flush=True)
