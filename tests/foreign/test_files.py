import argparse
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from foreign_models import iresnet18, write_onnx
from safetensors.torch import save_file
from torchvision.models import resnet18

from bioveil.errors import BioveilError
from bioveil.foreign import model_file
from bioveil.foreign.network import ForeignNetwork
from bioveil.recognizers import load_recognizer

IMAGES = torch.randint(256, (5, 3, 16, 16), generator=torch.Generator().manual_seed(0)).float()


def by_the_runtime(path, inputs):
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    views = (session.run(None, {name: x.numpy()})[0] for x in (inputs, inputs.flip(-1)))
    return F.normalize(torch.tensor(sum(views)))


@pytest.mark.parametrize(
    ("written", "options", "inputs"),
    [
        ({}, "", IMAGES / 127.5 - 1),
        ({"centring": True}, "", IMAGES / 127.5 - 1),
        ({}, ",order=BGR,range=0:1", IMAGES.flip(1) / 255),
    ],
)
def test_an_onnx_file_embeds_as_its_runtime_does(written, options, inputs):
    expected = by_the_runtime(write_onnx("plain.onnx"), inputs)
    model = write_onnx("a,b=c.onnx", **written) + options
    torch.testing.assert_close(load_recognizer(model).embed(IMAGES), expected, atol=1e-5, rtol=0)
    blueprint = model_file.read(model)
    trainable, frozen = ForeignNetwork(blueprint, trainable=True), ForeignNetwork(blueprint)
    torch.testing.assert_close(trainable(IMAGES), frozen(IMAGES), atol=1e-4, rtol=0)
    assert list(trainable.parameters())
    assert not list(frozen.parameters())


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("family", ["insightface", "tface", "adaface", "safetensors"])
def test_each_familys_weights_embed_as_its_network_does(family):
    seen = IMAGES.flip(1) if family == "adaface" else IMAGES
    state, expected = iresnet18(
        "insightface" if family == "insightface" else "irse", seen / 127.5 - 1
    )
    path = "model.pth"
    if family == "adaface":
        state = {f"model.{name}": value for name, value in state.items()} | {
            "head.m": torch.ones(1)
        }
        others = {"callbacks": {Trap: {}}, "hyper_parameters": argparse.Namespace(a=1), "x": Trap()}
        torch.save({"state_dict": state, **others}, path)
    elif family == "safetensors":
        save_file(
            {f"model.net.{name}": value for name, value in state.items()}, "model.safetensors"
        )
        with pytest.raises(BioveilError, match="order=rgb or"):
            load_recognizer("model.safetensors").embed(IMAGES)
        path = "model.safetensors,order=rgb"
    else:
        torch.save(state, path)
    recognizer = load_recognizer(path)
    assert recognizer.size == 16
    torch.testing.assert_close(recognizer(IMAGES), expected, atol=1e-4, rtol=1e-4)
    assert not Path("sprung").exists()


def test_weights_that_fit_in_part_and_files_of_other_models_are_refused():
    state, _ = iresnet18("irse", IMAGES)
    files = {
        "lacking.pth": (
            {k: v for k, v in state.items() if k != "body.3.res_layer.3.weight"},
            "Missing",
        ),
        "short.pth": ({k: v for k, v in state.items() if "body.7." not in k}, "blocks by width"),
        "more.pth": (state | {"body.0.res_layer.se_block.fc1.weight": torch.ones(1)}, "se_block"),
        "classifier.pth": (resnet18().state_dict(), "IResNet"),
        "tensor.pth": (torch.ones(1), "no state dict"),
    }
    for name, (content, message) in files.items():
        torch.save(content, name)
        with pytest.raises(BioveilError, match=message):
            load_recognizer(name)
    Path("text.onnx").write_text("not a model")
    for model, message in (
        ("text.onnx", "not ONNX"),
        (write_onnx("imagenet.onnx", length=1000), "no face recogniser"),
        (write_onnx("scores.onnx", last="Softmax"), "no face recogniser"),
        (write_onnx("detector.onnx", side=192), "size=192"),
        (write_onnx("a.onnx") + ",size=32", "16 pixels"),
        ("a.onnx,order=gbr", "order=rgb or bgr"),
        ("a.onnx,range=1:0", "must rise"),
        ("absent.onnx", "neither"),
        ("owner/models/a.onnx", "neither"),  # the hub is asked only for hf://
    ):
        with pytest.raises(BioveilError, match=message):
            load_recognizer(model)


@pytest.mark.slow
def test_a_classifier_from_the_hub_is_downloaded_and_refused():
    with pytest.raises(BioveilError, match="nor the whole IResNet"):
        load_recognizer("hf://timm/resnet18.a1_in1k/model.safetensors")
