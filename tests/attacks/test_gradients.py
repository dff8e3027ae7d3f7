import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bioveil.attacks import UpdateLeak
from bioveil.attacks.gradients import Step, invert_update
from bioveil.audit.updates import SharedFeatures
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.datamodules.palm.synthetic import draw_palm
from bioveil.federated import FedFed, Networks
from bioveil.nn.palm.predictor import Predictor, standardise


def test_an_update_holds_what_a_step_of_sgd_shows_in_the_sent_tensors():
    network = Predictor(10, "resnet18-narrow")
    images, sent = torch.rand(4, 3, 16, 16), ["resnet.conv1.weight", "resnet.bn1.running_mean"]
    update = Step(network, lambda x: F.cross_entropy(network(x).logits, torch.arange(4)), sent)(
        images
    )
    before = {name: network.state_dict()[name].clone() for name in sent}
    F.cross_entropy(network(images).logits, torch.arange(4)).backward()
    torch.optim.SGD(network.parameters(), 1).step()
    weights, mean = (network.state_dict()[name] for name in sent)
    torch.testing.assert_close(update.gradient, (before[sent[0]] - weights).flatten())
    ((found, _),) = update.statistics
    torch.testing.assert_close(found, (mean - 0.9 * before[sent[1]]) / 0.1)


def drawn_palms(side):
    """Four victims, four strangers, and a start from the mean of others."""
    pixels = [square_pixels(draw_palm(n, 1, 0), side) for n in range(24)]
    drawn = torch.tensor(np.stack(pixels)) / 255
    return drawn[:4], drawn[4:8], drawn[8:].mean(0) + 0.02 * torch.randn(4, 1, side, side)


def test_inversion_tells_the_batchs_palms_apart_and_finds_none_in_anothers_update():
    """On a shallow network, whose gradient protects nothing. All drawn palms look alike, so what
    a batch shares is taken off before comparing."""
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(1568, 10),
    )
    network, (palms, strangers, start) = nn.Sequential(*layers), drawn_palms(16)
    step = Step(
        network,
        lambda x: F.cross_entropy(network(standardise(x)), torch.arange(4)),
        network.state_dict(),
    )

    def resemblance(images):
        found = invert_update(step, step(images), start, 100)
        guesses, truths = (standardise(x).flatten(1) for x in (found, palms))
        return F.normalize(guesses - guesses.mean(0)) @ F.normalize(truths - truths.mean(0)).T

    own, other = resemblance(palms), resemblance(strangers)
    assert own.argmax(1).tolist() == [0, 1, 2, 3]
    assert own.diagonal().mean() > other.diagonal().mean() + 0.3


def test_on_the_desks_network_inversion_comes_nearer_the_victims_update_than_strangers_do():
    network, (palms, strangers, start) = Predictor(10, "resnet18-narrow"), drawn_palms(40)
    step = Step(
        network, lambda x: F.cross_entropy(network(x).logits, torch.arange(4)), network.state_dict()
    )
    update = step(palms)
    found, first, others = (
        float(F.cosine_similarity(step(images).gradient, update.gradient, 0))
        for images in (invert_update(step, update, start, 60), start, strangers)
    )
    assert found > max(first, others) + 0.1


@pytest.mark.parametrize(("sigma", "leaks"), [(0, True), (1000, False)])
def test_fedfeds_features_show_the_palm_unless_they_are_all_noise(sigma, leaks):
    """The VAE is untrained, so it takes nothing out."""
    palms = torch.tensor(np.stack([square_pixels(draw_palm(n, 1, 0), 16) for n in range(60)]))
    algorithm, own, victims = FedFed(sigma=sigma), palms[:40], palms[40:]
    network = algorithm.network(Networks(nn.Identity, nn.Identity))
    leak = UpdateLeak(algorithm, own, network, None, lambda share: [share(victims)], steps=40)
    for images in (SharedFeatures(learned).recover(leak) for learned in (False, True)):
        departures = (standardise(x.float() - x.float().mean(0)) for x in (images, victims))
        correlation = torch.mul(*departures).mean()
        assert correlation > 0.5 if leaks else correlation.abs() < 0.15
