import weakref

import kornia
import numpy as np
import oracle
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from bioveil.datamodules.augmentation import FaceAugmentation, Pipeline
from bioveil.errors import BioveilError
from bioveil.transforms import DLBP, LBP, ROWS, BlockDCT, Encoder, block_dct, dct, lbp

KINDS = "noise", "few levels", "grey", "flat", "saturated"
TABLE_1 = {
    "arcface": 3,
    "dctdp": 189,
    "dctdp-ff": 63,
    "hfcf-lbp-concat": 66,
    "hfcf-dlbp-add": 63,
    "hfcf-dlbp-concat-30": 30,
    "hfcf-dlbp-concat": 126,
    "hfcf-dlbp-multi": 63,
}


def picture(kind, height, width, seed):
    generator = np.random.default_rng(seed)
    noise = generator.integers(256, size=(3, height, width))
    pixels = {
        "noise": noise,
        "few levels": 100 + noise % 3,
        "grey": noise[:1],
        "flat": noise[:, :1, :1],
        "saturated": 255 * (noise % 2),
    }[kind]
    return np.broadcast_to(pixels, noise.shape).astype(np.uint8)


def pictures(kind):
    return st.builds(picture, st.just(kind), st.integers(1, 11), st.integers(1, 11), st.integers(0))


def batch(image, device="cpu"):
    return torch.tensor(image[None], device=device)


def test_block_dct_matches_dctdp(benchmarks, device):
    golden = np.load(benchmarks("formats/golden_bdct.npz"))
    rgb = torch.tensor(golden["rgb"], device=device)
    np.testing.assert_allclose(
        block_dct(rgb).flatten(1, 2).cpu(), golden["bdct"], atol=2e-3, rtol=0
    )
    np.testing.assert_allclose(Encoder("dctdp")(rgb).cpu(), golden["ac"], atol=2e-3, rtol=0)


@given(st.sampled_from(KINDS).flatmap(pictures))
def test_block_dct_matches_the_literal_steps(device, image):
    np.testing.assert_allclose(
        block_dct(batch(image, device))[0].cpu(), oracle.block_dct(image), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
@settings(max_examples=12)
def test_every_row_matches_the_literal_steps(device, kind, data):
    image = data.draw(pictures(kind))
    fused, rounding_decides = oracle.fuse(oracle.block_dct(image))
    assume(not rounding_decides.any())
    # Channels that differ must not tie in energy, or either order would be right.
    energy, ac = (fused[1:] ** 2).sum((1, 2)), fused[1:].reshape(63, -1)
    tied = np.isclose(energy[:, None], energy, rtol=2e-6, atol=0)
    assume(not (tied & (np.abs(ac[:, None] - ac).max(2) > 1e-4)).any())
    for row in ROWS:
        encoded = Encoder(row)(batch(image, device))[0].cpu()
        tolerance = 5e-2 if row == "hfcf-dlbp-multi" else 1e-3  # its errors grow 255-fold
        np.testing.assert_allclose(encoded, oracle.encode(row, image), 0, tolerance, err_msg=row)


def test_every_row_matches_the_literal_steps_on_a_real_face(benchmarks):
    image = np.array(Image.open(min(benchmarks("lfw").glob("A*/*.jpg")))).transpose(2, 0, 1)
    for row in "dctdp-ff", "hfcf-dlbp-concat":
        wrong = np.abs(Encoder(row)(batch(image))[0].numpy() - oracle.encode(row, image)) > 1e-3
        assert wrong.sum() <= oracle.fuse(oracle.block_dct(image))[1].sum()


@pytest.mark.parametrize("row", TABLE_1)
def test_output_is_that_of_each_image_alone_at_any_precision(device, row):
    images = torch.randint(256, (3, 3, 9, 14), dtype=torch.uint8, device=device)
    encoder = Encoder(row)
    expected = torch.cat([encoder(image[None]) for image in images])
    assert expected.shape == (3, TABLE_1[row], 9, 14)
    assert encoder.channels == TABLE_1[row]
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(device, dtype):
            encoded = encoder(images.to(dtype).contiguous(memory_format=torch.channels_last))
        torch.testing.assert_close(encoded, expected, rtol=0, atol=0)


def test_the_steps_are_kornia_modules_that_compose_with_kornias_own(device):
    image = picture("noise", 7, 6, 0)
    mirrored = np.ascontiguousarray(image[..., ::-1])
    coefficients = oracle.block_dct(mirrored)
    for step, expected in (
        (BlockDCT(), coefficients.reshape(192, 7, 6)),
        (Encoder("dctdp-ff"), oracle.fuse(coefficients)[0][1:]),
        (LBP(), oracle.lbp(mirrored)),
        (DLBP(), oracle.dlbp(mirrored)),
        (Encoder("hfcf-lbp-concat"), oracle.encode("hfcf-lbp-concat", mirrored)),
    ):
        assert isinstance(step, kornia.core.ImageModule)
        steps = kornia.augmentation.ImageSequential(
            kornia.augmentation.RandomHorizontalFlip(p=1), step
        )
        np.testing.assert_allclose(
            steps(batch(image, device).float())[0].cpu(), expected, atol=1e-3
        )


def test_a_pipeline_augments_in_training_alone_and_keeps_no_batch():
    model, image = torch.nn.ModuleDict({"encoder": LBP()}), picture("noise", 5, 5, 0)
    pipeline = Pipeline(FaceAugmentation(jitter=0.5)).of(model)
    given = {"image": batch(image).expand(8, -1, -1, -1), "seed": torch.arange(8)}
    trained, tested = pipeline.prepare(given, training=True), pipeline.prepare(given, False)
    assert not trained["augmented"].equal(given["image"].float())
    np.testing.assert_equal(
        trained["inputs"][0].numpy(), oracle.lbp(trained["augmented"][0].numpy())
    )
    np.testing.assert_equal(tested["inputs"][0].numpy(), oracle.lbp(image))
    np.testing.assert_equal(tested["mirrored"][0].numpy(), oracle.lbp(image[..., ::-1]))
    output = weakref.ref(pipeline(given["image"]).untyped_storage())
    assert output() is None


def test_flat_images_have_no_ac_at_all(device):
    assert not Encoder("dctdp")(batch(picture("flat", 7, 5, 1), device)).any()


def test_fusion_keeps_the_sign_and_gives_ties_to_the_earlier_colour():
    colours = torch.tensor([[1.0, -2, 0, 1], [-3, 2, 4, 0], [2, 1, -4, -5]]).view(1, 3, 4, 1, 1)
    assert dct.fuse_frequencies(colours).flatten().tolist() == [-3, -2, 4, -5]


def test_lbp_runs_clockwise_from_the_top_left():
    plane = torch.tensor([[9.0, 1, 5], [1, 5, 1], [1, 1, 7]])
    assert lbp.lbp(plane[None, None])[0, 0, 1, 1] == 1 + 4 + 16


def test_a_fitted_order_is_that_of_the_totals_and_is_saved(device):
    images = np.stack([picture("noise", 8, 6, seed) for seed in range(5)])
    energy, distance = np.sum([np.array(oracle.sort_keys(i), dtype=object) for i in images], 0)
    orders = np.argsort(-energy, kind="stable"), np.argsort(distance, kind="stable")
    fitted, loaded = (Encoder("hfcf-dlbp-concat", "fitted").to(device) for _ in range(2))
    unseen = picture("noise", 8, 6, 99)
    loaded.load_state_dict(fitted.state_dict())
    with pytest.raises(BioveilError, match="fit"):
        loaded(batch(unseen, device))

    fitted.fit(torch.from_numpy(images).split(2))
    loaded.load_state_dict(fitted.state_dict())
    expected = oracle.encode("hfcf-dlbp-concat", unseen, *orders)
    np.testing.assert_allclose(loaded(batch(unseen, device))[0].cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("row", ["dctdp", "dctdp-ff", "hfcf-dlbp-add", "hfcf-dlbp-multi"])
def test_gradients_reach_an_image_that_asks_for_them(row):
    image = (255 * torch.rand(1, 3, 5, 6)).requires_grad_()
    with torch.inference_mode():
        expected = Encoder(row)(image.detach())
    encoded = Encoder(row)(image)
    encoded.square().sum().backward()
    torch.testing.assert_close(encoded, expected, atol=5e-2, rtol=0)
    assert image.grad.abs().min() > 0


@pytest.mark.parametrize("shape", [(3, 8, 8), (2, 1, 8, 8), (2, 8, 8, 3), (2, 3, 0, 8)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(BioveilError, match=r"\(B, 3, H, W\)"):
        Encoder("dctdp")(torch.zeros(shape))


def test_a_similarity_of_too_many_planes_is_refused():
    class Wide(Encoder):
        def similarity(self, images):
            return images.repeat(1, 2, 1, 1)

    with pytest.raises(BioveilError, match="three similarity planes, got 6"):
        Wide("hfcf-dlbp-concat")(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("how", ["concat", "add", "multi"])
def test_maps_are_put_whole_into_an_image_of_several_spans(how, in_torch):
    codes = torch.randint(64, (2, 8, 113, 115), dtype=torch.uint8)
    chosen, before = torch.rand(2, 64).argsort()[:, :5], torch.randn(2, 7, 113, 115)
    maps = sum(2.0**n * (codes[:, n, None] == chosen[..., None, None]) for n in range(8))
    last = {"concat": maps, "add": before[:, 2:] + maps, "multi": before[:, 2:] * maps}[how]
    out = before.clone().requires_grad_(in_torch).clone()
    assert lbp.put_dlbp_maps(out, codes, chosen, how).equal(torch.cat([before[:, :2], last], 1))
