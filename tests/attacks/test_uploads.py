import numpy as np
import oracle
import pytest
import torch

from bioveil.attacks import least_squares
from bioveil.attacks.base import LeftOut
from bioveil.attacks.descent import Descent
from bioveil.attacks.epsilon import epsilons, nominal_budget, ranges
from bioveil.attacks.least_squares import CoefficientSolver
from bioveil.attacks.white_box import PartialWhiteBox, WhiteBox
from bioveil.audit.judge import black_box, learn
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.datamodules.formats.images import read_image
from bioveil.drawing import draw_face
from bioveil.lightning_modules import Inversion
from bioveil.metrics.leakage import fidelity
from bioveil.nn import LaplaceNoise
from bioveil.transforms import ROWS, Encoder
from bioveil.uploads import BlockShuffle, Blur, PartialFace


def stacked(images, size):
    return torch.stack([torch.from_numpy(square_pixels(image, size)) for image in images])


@pytest.fixture(scope="module")
def faces():
    """The attacker's, then the victims'."""
    return stacked((draw_face(person, 0) for person in range(54)), 16).split(48)


def psnr(found, originals):
    return float(fidelity(found, originals)[0].mean())


def floor(faces):
    return psnr(faces[0].float().mean(0).expand_as(faces[1]), faces[1])


def literal_matrix(height, width):
    """(63·H·W, H·W), from the literal DCT of one bright pixel at a time."""
    pixels = np.eye(height * width).reshape(-1, 1, height, width).repeat(3, 1)
    return np.stack([oracle.block_dct(each)[0, 1:].ravel() for each in pixels], 1)


def test_the_banded_solution_is_the_dense_one():
    weights, targets = (4 * torch.randn(63, 4, 5)).exp().double(), torch.randn(63, 4, 5).double()
    matrix, w = literal_matrix(4, 5), weights.numpy().ravel()
    normal = matrix.T @ (w[:, None] * matrix) + 0.5 * np.eye(20)
    expected = np.linalg.solve(normal, matrix.T @ (w * targets.numpy().ravel()))
    solver = CoefficientSolver(4, 5)
    found = solver.solve(weights, weights * targets, 0.5)
    np.testing.assert_allclose(found.flatten(), expected, atol=1e-3)
    np.testing.assert_allclose(solver.coefficients(found).flatten(), matrix @ expected, atol=1e-3)


@pytest.mark.parametrize("unevenness", [0.3, 8])
def test_a_large_plane_is_solved_as_a_small_one_is(monkeypatch, unevenness):
    weights, solver = (
        (unevenness * torch.randn(63, 20, 70)).exp().double(),
        CoefficientSolver(20, 70),
    )
    weighted = weights * (solver.coefficients(50 * torch.randn(20, 70).double()) + 1)
    with monkeypatch.context() as patched:
        if unevenness < 1:
            patched.delattr(least_squares, "_factorised")
        found = solver.solve(weights, weighted, 1e-3)
    monkeypatch.setattr(least_squares, "_SMALL_SIDE", 70)
    np.testing.assert_allclose(found, solver.solve(weights, weighted, 1e-3), atol=0.05)


@pytest.mark.parametrize("row", ROWS)
def test_white_box_inverts_every_row_and_finds_nothing_in_pure_noise(faces, row):
    own, victims = faces
    encoder = Encoder(row)
    found, order = WhiteBox(encoder, None, own).invert(encoder(victims))
    least = {"arcface": 55, "dctdp": 55, "hfcf-dlbp-multi": floor(faces)}.get(row, floor(faces) + 4)
    assert psnr(found, victims) > least
    if row == "hfcf-dlbp-concat":
        assert (order == encoder.frequencies(victims))[:, :10].float().mean() > 0.8

    noise = LaplaceNoise((encoder.channels, 16, 16), budget_mean=1e-7)
    found, _ = WhiteBox(encoder, noise, own).invert(noise(encoder(victims)))
    assert psnr(found, victims) < floor(faces) + 0.2


def test_white_box_inverts_each_of_partialfaces_subsets_and_orders(faces):
    protection, victims = PartialFace().eval(), faces[1].repeat(3, 1, 1, 1)
    attacker = PartialWhiteBox(protection.frequencies.flatten(0, 1), faces[0])
    uploads = protection.upload(victims, torch.arange(18))
    found = attacker.invert(uploads)
    assert psnr(found, victims) > floor(faces) + 3
    misfit = (protection.upload(found, torch.arange(18)) - uploads)[:, :9].flatten(1).norm(dim=1)
    assert (misfit < 0.2 * uploads[:, :9].flatten(1).norm(dim=1)).all()


def test_white_box_finds_the_few_elements_that_learned_noise_spares(faces):
    own, victims = faces
    encoder, noise = Encoder("dctdp"), LaplaceNoise((189, 16, 16), budget_mean=0.02)
    with torch.no_grad():
        noise.rho[[0, 1, 7, 15]] = 12
        noise.loc.normal_(0, 50)
    found, _ = WhiteBox(encoder, noise, own).invert(noise(encoder(victims)))
    assert psnr(found, victims) > 38


@pytest.mark.slow
def test_white_box_reaches_38_db_on_lfw_at_the_default_noise(benchmarks):
    own = stacked(map(read_image, sorted(benchmarks("cfp").glob("*/*/*/frontal/01.*"))[:32]), 112)
    victims = stacked(map(read_image, sorted(benchmarks("lfw").glob("*/*_0001.*"))[::300]), 112)
    encoder, noise = Encoder("dctdp-ff"), LaplaceNoise((63, 112, 112))
    assert psnr(WhiteBox(encoder, noise, own).invert(noise(encoder(victims)))[0], victims) > 38


@pytest.mark.parametrize("signal", [1, 0])
def test_black_box_learns_an_open_upload_and_nothing_from_pure_noise(faces, signal):
    def upload(images):
        return signal * images.float() + torch.randn(images.shape)

    gain = psnr(black_box(upload, faces[0], [upload(faces[1])], 60), faces[1]) - floor(faces)
    assert gain > 4 if signal else gain < 0.5


def test_the_stemmed_inverse_learns_a_dct_upload_of_an_odd_size(faces):
    own, victims = odd = [each[..., :15, :15] for each in faces]
    upload = Encoder("dctdp-ff")
    learn(model := Inversion(upload, own, stem=True), own, 60, 4)
    assert psnr(model(upload(victims)).detach(), victims) > floor(odd) + 4


def descended(protection, faces):
    own, victims = faces

    def mean(uploads):
        return own.float().mean(0).expand(len(uploads), -1, -1, -1)

    return Descent(protection, mean, own, 10)(protection.upload(victims))


def test_descent_undoes_a_shuffle_and_sharpens_a_blur(faces):
    assert psnr(descended(BlockShuffle(4), faces), faces[1]) > 55
    blurred = 127.5 * (Blur(0.08).upload(faces[1]) + 1)
    assert psnr(descended(Blur(0.08), faces), faces[1]) > psnr(blurred, faces[1]) + 6


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda images, _: images.round(), "zero everywhere"),
        (lambda images, _: torch.tensor(images.numpy()), "no gradient"),
        (lambda images, seeds: images + 1e4 * (seeds % 999)[:, None, None, None], "not improve"),
    ],
)
def test_descent_says_why_it_is_left_out(faces, change, reason):
    (protection := Blur()).forward = change
    with pytest.raises(LeftOut, match=reason):
        descended(protection, faces)


def test_an_unsorted_range_is_what_the_worst_two_images_differ_by():
    expected = 255 * np.abs(literal_matrix(4, 5)).sum(1).reshape(63, 4, 5)
    np.testing.assert_allclose(ranges("dctdp-ff", 4, 5), expected, atol=1e-3)


@pytest.mark.parametrize("row", ROWS)
def test_no_two_images_differ_by_more_than_the_range(row):
    encoded = Encoder(row)(255 * torch.randint(2, (300, 3, 4, 5)))
    assert (encoded.amax(0) - encoded.amin(0) <= ranges(row, 4, 5) + 1e-3).all()


def test_the_nominal_budget_is_exceeded_by_two_faces_unless_the_noise_clips(faces):
    own, victims = faces
    encoder, shape = Encoder("hfcf-dlbp-concat"), (126, 16, 16)
    found = epsilons(encoder, LaplaceNoise(shape), victims)
    nominal = nominal_budget(LaplaceNoise(shape))
    assert nominal == pytest.approx((4, 4, 4 * 126 * 256))
    assert set(found) == {"witnessed", "guaranteed"}
    assert nominal.image < found["witnessed"].image < found["guaranteed"].image

    noise = LaplaceNoise(shape, sensitivity="fitted")
    noise.fit([encoder(own)])
    # Under one draw of the noise, two outputs differ by what the mechanism lets through.
    extremes = encoder(255 * torch.randint(2, (2, 3, 16, 16)))
    first, second = noise(extremes, torch.zeros(2, dtype=torch.int64)).detach()
    assert ((first - second).abs() <= 4.001 * noise.scale()).all()
    assert ((first - second).abs() / noise.scale()).nan_to_num(0).max() > 3.99
    found = epsilons(encoder, noise, victims)
    assert found["witnessed"].image < found["guaranteed"].image <= 4.001 * 126 * 256
