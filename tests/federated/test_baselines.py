from functools import partial

import numpy as np
import pytest
import torch
import toy
from torch import nn
from toy import (
    assert_close,
    combine,
    descend,
    entropy,
    federate,
    forward,
    rate,
    run,
    unit,
)

from bioveil import federated
from bioveil.errors import BioveilError
from bioveil.federated.algorithms.distillation import VAE

DATA, HEAD = toy.Data(), "classifier.weight"
TRAIN = [DATA.arrays("train", k) for k in (0, 1)]


def loss_of(k):
    x, y = TRAIN[k]
    return lambda w: entropy(forward(w, x)[0], y)


def start(coordinator):
    return toy.weights(coordinator.network.state_dict())


def mean(models):
    return combine((3 / 9, models[0]), (6 / 9, models[1]))


def test_fedavg_weighs_by_images_and_each_client_keeps_its_momentum():
    coordinator = federate(federated.FedAvg(), momentum=0.5, weight_decay=0.1)
    w = start(coordinator)
    velocity = [combine((0, w))] * 2
    for done in range(3):
        for k in 0, 1:
            velocity[k] = combine((0.5, velocity[k]), (1, toy.gradient(loss_of(k), w)), (0.1, w))
        w = mean([combine((1, w), (-rate(done), each)) for each in velocity])
    for client in run(coordinator, 3):
        assert_close(client, w)
    assert coordinator.history[0]["bytes up"] == coordinator.history[2]["bytes down"] == 2 * 39 * 4


def test_local_clients_never_meet():
    coordinator = federate(federated.Local())
    w = start(coordinator)
    for k, client in enumerate(run(coordinator, 2)):
        assert_close(client, descend(loss_of(k), descend(loss_of(k), w, rate(0)), rate(1)))
    assert coordinator.history[1]["bytes up"] == coordinator.history[1]["bytes down"] == 0


def test_centralised_is_one_model_on_all_images():
    coordinator = federate(federated.Centralised(), local_epochs=2)
    x, y = DATA.arrays("train", None)
    expected = descend(lambda w: entropy(forward(w, x)[0], y), start(coordinator), rate(0), 2)
    for client in run(coordinator, 1):
        assert_close(client, expected)


def test_fedprox_pulls_towards_the_global_model():
    coordinator = federate(federated.FedProx(mu=0.7), local_epochs=3)
    anchor = start(coordinator)

    def loss(k, w):
        return loss_of(k)(w) + 0.35 * sum(((w[n] - anchor[n]) ** 2).sum() for n in w)

    expected = mean([descend(partial(loss, k), anchor, rate(0), 3) for k in (0, 1)])
    assert_close(run(coordinator, 1)[0], expected)


@pytest.mark.parametrize(
    "limit",
    [federated.FedProx(mu=0), federated.Moon(mu=0), federated.FedALA(("classifier",), eta=0)],
)
def test_the_limiting_cases_are_exactly_fedavg(limit):
    runs = [federate(each, local_epochs=2, momentum=0.9) for each in (limit, federated.FedAvg())]
    assert_close(run(runs[0], 3)[1], run(runs[1], 3)[1], tolerance=0)


def test_scaffold_corrects_by_mean_gradients_also_with_an_idle_client():
    data = toy.Data((3, 6, 4))
    coordinator = federate(
        federated.Scaffold(), data, local_epochs=2, momentum=0.25, participation=0.67
    )
    w = start(coordinator)
    server, own = combine((0, w)), [combine((0, w))] * 3
    actual = run(coordinator, 4)[0]
    for done, record in enumerate(coordinator.history):
        models, c = [], server
        for k in (k for k in range(3) if f"c{k}/loss" in record):
            (x, y), local, gradients = data.arrays("train", k), w, []
            for _ in range(2):
                gradients.append(
                    toy.gradient(lambda v, x=x, y=y: entropy(forward(v, x)[0], y), local)
                )
                lr = rate(done) / 0.75
                local = combine((1, local), (-lr, gradients[-1]), (lr, own[k]), (-lr, c))
            # Under plain SGD the update rule comes to the mean of the round's gradients.
            new = combine((0.5, gradients[0]), (0.5, gradients[1]))
            server, own[k] = combine((1, server), (1 / 3, new), (-1 / 3, own[k])), new
            models.append((0.5, local))
        w = combine(*models)
    assert_close(actual, w)
    assert_close(toy.weights(coordinator.server["variate"]), server)


def test_moon_contrasts_the_global_model_with_the_previous_one():
    coordinator = federate(federated.Moon(mu=2, temperature=0.5))
    w = start(coordinator)
    previous = [descend(loss_of(k), w, rate(0)) for k in (0, 1)]  # both references are equal
    w = mean(previous)

    def loss(k, v):
        z, *others = (unit(forward(each, TRAIN[k][0])[1]) for each in (v, w, previous[k]))
        near, far = (np.exp((z * other).sum(1) / 0.5) for other in others)
        return loss_of(k)(v) - 2 * np.log(near / (near + far)).mean()

    expected = mean([descend(partial(loss, k), w, rate(1)) for k in (0, 1)])
    assert_close(run(coordinator, 2)[0], expected)


def test_fedproc_contrasts_with_the_global_class_means():
    coordinator = federate(federated.FedProc(temperature=0.5))
    models = [descend(loss_of(k), start(coordinator), rate(0)) for k in (0, 1)]
    features = [(forward(w, x)[1], y) for w, (x, y) in zip(models, TRAIN, strict=True)]
    z, y = (np.concatenate(each) for each in zip(*features, strict=True))
    means = np.array([z[y == palm].mean(0) for palm in range(3)])  # so weighted by their counts

    def loss(k, w):
        x, y = TRAIN[k]
        contrast = entropy(unit(forward(w, x)[1]) @ unit(means).T / 0.5, y)
        return 0.75 * contrast + 0.25 * loss_of(k)(w)

    expected = mean([descend(partial(loss, k), mean(models), rate(1)) for k in (0, 1)])
    assert_close(run(coordinator, 2)[0], expected)


def test_fedml_exchanges_public_embeddings_and_no_weights():
    coordinator = federate(federated.FedML(instance=0.02, relation=0.1))
    public = DATA.arrays("public", None)[0]
    models = [descend(loss_of(k), start(coordinator), rate(0)) for k in (0, 1)]
    agreed = unit(sum(n * unit(forward(w, public)[1]) for n, w in zip((3, 6), models, strict=True)))

    def loss(k, w):
        own = unit(forward(w, public)[1])
        relation = ((own @ own.T - agreed @ agreed.T) ** 2).mean()
        return loss_of(k)(w) + 0.02 * (1 - (own * agreed).sum(1).mean()) + 0.1 * relation

    for k, client in enumerate(run(coordinator, 2)):
        assert_close(client, descend(partial(loss, k), models[k], rate(1)))
    assert coordinator.history[0]["bytes up"] == 2 * 4 * 3 * 4


def test_fedapen_shares_one_model_and_learns_the_mix_of_logits():
    coordinator = federate(federated.FedAPEN(balance_epochs=2, balance_lr=0.5), clip=0.05)
    first = start(coordinator)
    models = []
    for x, y in TRAIN:
        trained = {}
        for own, peer in ("private.", "shared."), ("shared.", "private."):
            other = forward(first, x, peer)[0]

            def loss(w, x=x, y=y, own=own, other=other):
                logits = forward(w, x, own)[0]
                p, q = toy.softmax(other), toy.softmax(logits)
                divergence = (p * np.log(p / q)).sum(1).mean()
                return entropy(logits, y) + divergence + entropy((logits + other) / 2, y)

            w = {n: v for n, v in first.items() if own in n}
            gradient = toy.gradient(loss, w)
            norm = np.sqrt(sum((g**2).sum() for g in gradient.values()))
            assert norm > 0.05  # so each model is clipped, by its own norm
            trained |= combine((1, w), (-rate(0) * 0.05 / norm, gradient))
        models.append(trained)
    plain_mean = combine((0.5, models[0]), (0.5, models[1]))
    shared = {name: value for name, value in plain_mean.items() if "shared." in name}
    for k, client in enumerate(run(coordinator, 1)):
        w, (x, y) = models[k] | shared, DATA.arrays("adaptation", k)
        a, b = (forward(w, x, prefix)[0] for prefix in ("private.", "shared."))
        learned = descend(
            lambda v, a=a, b=b, y=y: entropy(v["balance"] * a + (1 - v["balance"]) * b, y),
            {"balance": np.array(0.5)},
            0.5,
            2,
        )
        assert_close(client, w | learned)


def test_fedapen_starts_each_round_without_momentum():
    runs = [federate(federated.FedAPEN(), momentum=each) for each in (0, 0.9)]  # a step a round
    assert_close(run(runs[0], 3)[0], run(runs[1], 3)[0])


def with_heads(models):
    """The mean body under each client's own head."""
    return [mean(models) | {HEAD: each[HEAD]} for each in models]


@pytest.mark.parametrize(
    ("algorithm", "private"), [(federated.FedPer(), False), (federated.FedAvg(), True)]
)
def test_fedper_averages_the_body_alone(algorithm, private):
    coordinator = federate(algorithm, private_heads=private)
    models = [start(coordinator)] * 2
    for done in range(3):
        models = with_heads([descend(loss_of(k), models[k], rate(done)) for k in (0, 1)])
    for client, expected in zip(run(coordinator, 3), models, strict=True):
        assert_close(client, expected)
    assert coordinator.history[0]["bytes up"] == 2 * 30 * 4


def test_fedrep_trains_the_head_and_then_the_body():
    def only(names, k, w, lr, steps):
        return w | descend(lambda v: loss_of(k)(w | v), {n: w[n] for n in names}, lr, steps)

    coordinator = federate(federated.FedRep(head_epochs=3), local_epochs=2)
    models = [start(coordinator)] * 2
    body = set(models[0]) - {HEAD}
    for lr in rate(0), rate(1):
        models = [only([HEAD], k, models[k], lr, 3) for k in (0, 1)]
        models = with_heads([only(body, k, models[k], lr, 2) for k in (0, 1)])
    for client, expected in zip(run(coordinator, 2), models, strict=True):
        assert_close(client, expected)


@pytest.mark.parametrize(
    "name", ["FedProx", "Scaffold", "Moon", "FedALA", "FedAPEN", "AdaptPFL", "FedML", "Local"]
)
def test_a_private_head_is_trained_and_never_travels(name):
    coordinator = federate(toy.algorithm(getattr(federated, name)), private_heads=True)
    first, second = run(coordinator, 2)
    heads = [key for key in first if "classifier" in key]
    assert heads
    assert all((first[key] != second[key]).any() for key in heads)
    assert not {key for section in coordinator.server.values() for key in section} & set(heads)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (federated.FedProc(), {"private_heads": True}, "fedproc cannot keep the heads private"),
        (federated.FedFed(), {"private_heads": True}, "fedfed cannot keep the heads private"),
        (federated.FedALA(("classifier",)), {"private_heads": True}, "nothing to blend"),
        (federated.Scaffold(), {"optimizer": "adam"}, "SGD only"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(algorithm, options, message):
    with pytest.raises(BioveilError, match=message):
        federate(algorithm, **options).run_round()


def test_adam_keeps_its_moments_between_rounds():
    coordinator = federate(federated.Local(), optimizer="adam", momentum=0.9)
    w = start(coordinator)
    m = v = combine((0, w))
    for step in 1, 2:
        g = toy.gradient(loss_of(0), w)
        m, v = combine((0.9, m), (0.1, g)), {n: 0.999 * v[n] + 0.001 * g[n] ** 2 for n in g}
        move = {n: m[n] / (1 - 0.9**step) / (np.sqrt(v[n] / (1 - 0.999**step)) + 1e-8) for n in g}
        w = combine((1, w), (-rate(step - 1), move))
    assert_close(run(coordinator, 2)[0], w, 1e-4)


@pytest.mark.parametrize("algorithm", [federated.FedAvg(), federated.Centralised()])
def test_a_newcomer_changes_no_round_and_then_trains_on_its_own_images(algorithm):
    data = toy.Data((3, 6, 4))
    data.newcomer = "c2"
    coordinator = federate(algorithm, data)
    expected = run(federate(algorithm), 2)[0]
    assert_close(run(coordinator, 2)[2], expected, tolerance=0)

    def join(index, client):
        coordinator.join_late(index, client)
        return toy.weights(client.network.state_dict())

    x, y = data.arrays("train", 2)
    joined = descend(lambda w: entropy(forward(w, x)[0], y), expected, rate(2), 5)
    assert_close(coordinator.evaluate(join)[2], joined)
    assert_close(run(coordinator, 0)[2], expected, tolerance=0)


class ScalingVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.3, 0.6, 0.9]).view(3, 1, 1))

    def forward(self, images):
        return self.gain * images, self.gain.square().sum()


def test_fedfed_distils_then_shares_once_then_trains_on_the_shared_features(monkeypatch):
    monkeypatch.setattr("bioveil.federated.algorithms.distillation.VAE", ScalingVAE)
    coordinator = federate(federated.FedFed(distillation=0.25, sigma=0))

    def plain(w, x, y):
        return entropy(forward(w, x, "predictor.")[0], y)

    def distillation(w, x, y):
        q = w["vae.gain"] * x
        vae = 50 * ((q - x) ** 2).mean() + 0.005 * (w["vae.gain"] ** 2).sum()
        return vae + 2 * plain(w, x - q, y) + 0.4 * plain(w, x, y)

    w, models = start(coordinator), []
    for x, y in TRAIN:
        gradient = toy.gradient(partial(distillation, x=x, y=y), w)
        adam = {"vae.gain": w["vae.gain"] - 1e-3 * np.sign(gradient["vae.gain"])}
        models.append(combine((1, w), (-rate(0), gradient)) | adam)
    assert_close(run(coordinator, 1)[0], w := mean(models))

    w = mean([descend(partial(plain, x=x, y=y), w, rate(1)) for x, y in TRAIN])
    assert_close(run(coordinator, 1)[0], w)
    for k, (x, y) in enumerate(TRAIN):
        expected = {"inputs": np.vstack([(1 - w["vae.gain"]) * x] * 2), "labels": np.tile(y, 2)}
        assert_close(toy.weights(coordinator.server[f"features of {k}"]), expected)

    # With one shared feature left, every draw from the pool is known.
    del coordinator.server["features of 1"]
    kept = {key: value[:1] for key, value in coordinator.server["features of 0"].items()}
    coordinator.server["features of 0"] = kept

    def extended(v, x, y):
        return (plain(v, x, y) + 2 * plain(v, kept["inputs"].double().numpy(), [0])) / 3

    w = mean([descend(partial(extended, x=x, y=y), w, rate(2)) for x, y in TRAIN])
    assert_close(run(coordinator, 1)[0], w)
    assert coordinator.history[2]["bytes up"] == 2 * 39 * 4


def test_fedfeds_features_carry_noise_of_sigma():
    shared = []
    for sigma in 0, 0.2:
        algorithm = federated.FedFed(distillation=0.01, sigma=sigma)
        coordinator = federate(algorithm, toy.Data((300,)))
        coordinator.history.append({})  # past the distillation, with equal VAEs
        coordinator.run_round()
        shared.append(coordinator.server["features of 0"]["inputs"])
    deviations = [each.std().item() for each in (shared[1] - shared[0]).chunk(2)]
    assert deviations == pytest.approx([0.2, 0.25], rel=0.05)


def test_the_vaes_divergence_is_that_from_a_standard_normal():
    vae, images = VAE(), 5 * torch.randn(2, 3, 20, 20)
    centre, log_variance = vae.down(images).chunk(2, 1)
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(
        normal(centre, (log_variance / 2).exp()), normal(0, 1)
    )
    reconstruction, divergence = vae(images)
    assert reconstruction.shape == images.shape
    torch.testing.assert_close(divergence, expected.mean())
