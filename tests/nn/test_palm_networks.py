import math
import warnings

import pytest
import timm
import torch
import toy
from safetensors.torch import save_file

from bioveil.errors import BioveilError
from bioveil.nn.palm.decoupled import HED, DecoupledNetwork, balanced_edge_loss, mmd
from bioveil.nn.palm.predictor import Predictor, standardise
from bioveil.tensors import check_range
from bioveil.transforms import Encoder


def test_mmd_matches_the_double_sum_and_survives_equal_rows():
    a, b = torch.randn(2, 5, 4).softmax(2)
    assert mmd(a, b).item() == pytest.approx(toy.mmd(a.numpy(), b.numpy()), abs=1e-5)
    same = torch.full((3, 4), 0.25, requires_grad=True)
    (value := mmd(same, same)).backward()
    assert value == 0
    assert same.grad.isfinite().all()


def test_the_edge_loss_is_balanced_within_each_image():
    logits, edges = torch.randn(2, 6, 3, 4), torch.rand(2, 3, 4) < 0.3
    total = 0
    for outputs, truth in zip(logits.sigmoid(), edges, strict=True):
        b = (~truth).float().mean()
        for p in outputs:
            total += -b * p[truth].log().sum() - (1 - b) * (1 - p[~truth]).log().sum()
    torch.testing.assert_close(balanced_edge_loss(logits, edges), total / 24)


def test_hed_fuses_five_sides_at_the_input_size():
    hed = HED("vgg-narrow")
    logits = hed(torch.rand(2, 3, 37, 21))
    assert logits.shape == (2, 6, 37, 21)
    torch.testing.assert_close(logits[:, 5], logits[:, :5].mean(1) + hed.fusion.bias)


def test_hed_takes_vgg16s_weights_and_taps_its_five_stages():
    vgg = timm.create_model("vgg16").features
    save_file(
        {f"features.{name}": value for name, value in vgg.state_dict().items()}, "v.safetensors"
    )
    hed, images, tapped = HED("vgg16"), torch.rand(1, 3, 32, 32), []
    hed.load_imagenet("v.safetensors")
    for side in hed.sides:
        side.register_forward_pre_hook(lambda _, inputs: tapped.append(inputs[0]))
    hed(images)
    for maps, end in zip(tapped, (4, 9, 16, 23, 30), strict=True):  # conv1_2 to conv5_3
        torch.testing.assert_close(maps, vgg[:end]((images - hed.mean) / hed.std))
    with pytest.raises(BioveilError, match="do not fit"):
        HED("vgg-narrow").load_imagenet("v.safetensors")


def test_imagenet_weights_by_name_and_from_a_file_give_timms_features():
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.save(reference.state_dict(), "resnet.pth")
    images = torch.rand(2, 3, 64, 64)
    expected = reference.forward_features(standardise(images)).mean((2, 3))
    for source in "resnet18.a1_in1k", "resnet.pth":
        predictor = Predictor(7).eval()
        predictor.load_imagenet(source)
        torch.testing.assert_close(predictor(images).features, expected, atol=1e-4, rtol=1e-4)
    encoded = Predictor(7, encoder=Encoder("dctdp-ff"))
    encoded.load_imagenet("resnet.pth")
    assert encoded(images).logits.shape == (2, 7)


def test_a_resnet34s_weights_do_not_pass_for_a_resnet18s():
    torch.save(timm.create_model("resnet34").state_dict(), "deeper.pth")
    with pytest.raises(BioveilError, match=r"deeper.pth.*left over, such as layer1\.2"):
        Predictor(3).load_imagenet("deeper.pth")


def test_pixels_in_the_other_range_get_a_warning():
    images, predictor = torch.rand(2, 3, 16, 16), Predictor(3, "resnet18-narrow").eval()
    decoupled = DecoupledNetwork(HED("vgg-narrow"), predictor, predictor)
    for network in predictor, decoupled:
        with pytest.raises(BioveilError, match=r"palm network takes pixels in 0\.\.1.*Divide"):
            network(255 * images)
    with pytest.raises(BioveilError, match=r"The face network takes pixels in 0\.\.255.*Multiply"):
        check_range(images, 255, "The face network")

    spike = torch.zeros(2, 3, 64, 64)
    spike[..., 0, 0] = 1
    with warnings.catch_warnings(action="error"):
        decoupled(images)
        for shared in standardise(spike), standardise(images) + 3 * torch.randn_like(images):
            predictor(shared)  # as FedFed's features are
        for fine in 255 * images, 0 * images, images.round().byte(), images[:0], images.to("meta"):
            check_range(fine, 255, "The face network")


def test_weights_that_cannot_be_had_or_that_run_code_are_refused():
    torch.save({"conv1.weight": math.sqrt}, "odd.pth")
    for source in "odd.pth", "missing.pth", "resnet18.no_such_tag":
        with pytest.raises(BioveilError, match=f"Cannot get the weights {source}.*null"):
            Predictor(3, "resnet18-narrow").load_imagenet(source)


def test_the_palm_is_decoupled_and_the_ensemble_mixes_probabilities_and_cosines():
    predictors = [Predictor(5, "resnet18-narrow") for _ in range(2)]
    network = DecoupledNetwork(HED("vgg-narrow"), *predictors).eval()
    network.balance.fill_(0.3)
    images = torch.rand(2, 3, 32, 32)
    identity, context = network.decouple(images)
    torch.testing.assert_close(identity + context, images)
    assert (identity == identity[:, :1]).all()
    first, second, joined = predictors[0](identity), predictors[1](context), network(images)
    expected = 0.3 * first.logits.softmax(1) + 0.7 * second.logits.softmax(1)
    torch.testing.assert_close(joined.logits.exp(), expected)
    cosines = [torch.cosine_similarity(*each.features, dim=0) for each in (first, second)]
    torch.testing.assert_close(torch.dot(*joined.features), 0.3 * cosines[0] + 0.7 * cosines[1])
