"""Tiny face models in the files that other projects write, and their layouts' literal steps."""

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from bioveil.nn.iresnet import NARROW, IResNet

STAGES = {"insightface": "layer{stage}.{block}", "irse": "body.{index}"}


def write_onnx(
    path, side=16, length=24, batch="batch", centring=False, seed=0, last="Identity", grey=False
):
    """Convolution, PReLU and a linear layer. With `centring` it takes 0..255, as MXNet's do."""
    chance = np.random.default_rng(seed)
    weights = {
        "mean": np.array(127.5 if centring else 0),
        "gain": np.array(1 / 127.5 if centring else 1),
        "kernel": chance.normal(0, 0.2, (8, 3, 4, 4)),
        "slope": np.full((8, 1, 1), 0.25),
        "linear": chance.normal(0, 0.1, (length, 8 * (side // 4) ** 2)),
    }
    if grey:  # and blind to brightness, as a trained recogniser nearly is
        luma = weights["kernel"][:, :1].repeat(3, 1)
        weights["kernel"] = luma - luma.mean((2, 3), keepdims=True)
    nodes = [
        helper.make_node("Sub", ["image", "mean"], ["a"]),
        helper.make_node("Mul", ["a", "gain"], ["b"]),
        helper.make_node("Conv", ["b", "kernel"], ["c"], kernel_shape=[4, 4], strides=[4, 4]),
        helper.make_node("PRelu", ["c", "slope"], ["d"]),
        helper.make_node("Flatten", ["d"], ["e"]),
        helper.make_node("Gemm", ["e", "linear"], ["f"], transB=1),
        helper.make_node(last, ["f"], ["embedding"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch, 3, side, side])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [batch, length])],
        [
            numpy_helper.from_array(value.astype(np.float32), name)
            for name, value in weights.items()
        ],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )
    return str(path)


def iresnet18(layout, images):
    """Draws each weight as the network of that layout reaches it. -> (state dict, embeddings)."""
    state, irse = {}, layout == "irse"

    def drawn(name, *shape, low=-1.0):
        fan_in = np.prod(shape[1:]) ** 0.5
        return state.setdefault(name, torch.empty(shape).uniform_(low, 1) / fan_in)

    def convolve(x, name, width, size=3, stride=1):
        return F.conv2d(
            x, drawn(f"{name}.weight", width, x.shape[1], size, size), None, stride, size // 2
        )

    def norm(x, name, affine=True):
        parts = ["running_mean", "running_var", *["weight", "bias"] * affine]
        state[f"{name}.num_batches_tracked"] = torch.tensor(1)
        return F.batch_norm(x, *(drawn(f"{name}.{part}", x.shape[1], low=0.3) for part in parts))

    def prelu(x, name):
        return F.prelu(x, drawn(f"{name}.weight", x.shape[1], low=0))

    a, b, c = (f"input_layer.{n}" for n in range(3)) if irse else ("conv1", "bn1", "prelu")
    x = prelu(norm(convolve(images, a, 64), b), c)
    for index in range(8):
        width, stride = 64 << index // 2, 2 - index % 2
        above = STAGES[layout].format(stage=1 + index // 2, block=index % 2, index=index)
        inner = (
            [f"res_layer.{n}" for n in range(6)]
            if irse
            else ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"]
        )
        a, b, c, d, e, f = (f"{above}.{name}" for name in inner)
        y = norm(
            convolve(prelu(norm(convolve(norm(x, a), b, width), c), d), e, width, 3, stride), f
        )
        if stride == 2 and not (irse and index == 0):
            down = f"{above}.{'shortcut_layer' if irse else 'downsample'}"
            x = y + norm(convolve(x, f"{down}.0", width, 1, 2), f"{down}.1")
        else:
            x = y + x[..., ::stride, ::stride]
    a, b, c = (f"output_layer.{n}" for n in (0, 3, 4)) if irse else ("bn2", "fc", "features")
    x = norm(x, a).flatten(1)
    x = F.linear(x, drawn(f"{b}.weight", 32, x.shape[1]), drawn(f"{b}.bias", 32))
    return state, norm(x, c, affine=not irse)


def _unit(inputs, outputs, size=1, stride=1, groups=1, linear=False):
    convolution = nn.Conv2d(inputs, outputs, size, stride, int(size == 3), 1, groups, False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *[nn.PReLU(outputs)] * (not linear))


class MobileFaceNet(nn.Module):
    """Inverted residuals, a global depthwise convolution, and a normalised embedding."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 8, 3, 2), _unit(8, 8, 3, 2, groups=8))
        self.block = nn.Sequential(
            _unit(8, 16), nn.ReLU6(), _unit(16, 16, 3, groups=16), _unit(16, 8, linear=True)
        )
        self.pool = nn.Sequential(_unit(8, 32), _unit(32, 32, 4, groups=32, linear=True))
        self.out = nn.Sequential(nn.Linear(32, 24, bias=False), nn.BatchNorm1d(24))

    def forward(self, images):
        x = self.stem(images)
        x = self.pool(x + self.block(x))
        return F.normalize(self.out(x.view(x.size(0), -1)))


class ViT(nn.Module):
    """One block, with a class token."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 16, 4, 4), nn.LayerNorm(16)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.places = nn.Parameter(torch.randn(1, 17, 16))
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 24)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, images):
        batch, patches = images.shape[0], self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(batch, -1, -1), patches], 1) + self.places
        qkv = self.qkv(self.norm(x)).reshape(batch, 17, 3, 2, 8).permute(2, 0, 3, 1, 4)
        q, k, v = qkv[0], qkv[1], qkv[2]
        x = x + ((q @ k.transpose(2, 3) / 8**0.5).softmax(-1) @ v).transpose(1, 2).reshape(
            batch, 17, 16
        )
        return self.out((x + self.mlp(x))[:, 0])


ARCHITECTURES = {
    "iresnet": lambda: IResNet(3, 16, 24, NARROW),
    "mobilefacenet": MobileFaceNet,
    "vit": ViT,
}


def export_onnx(path, architecture, opset):
    """By torch's old exporter, or at opset 20 by today's, which keeps the weights beside it."""
    torch.manual_seed(0)
    network, images = ARCHITECTURES[architecture](), 2 * torch.rand(8, 3, 16, 16) - 1
    for _ in range(30):  # for BatchNorm's statistics
        network(images)
    if opset == 20:
        options = {"dynamic_shapes": ({0: torch.export.Dim("batch")},), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": {"image": {0: "batch"}}}
    torch.onnx.export(
        network.eval(), (images[:2],), path, input_names=["image"], opset_version=opset, **options
    )
    return str(path)
