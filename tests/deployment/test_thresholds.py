"""The default threshold bounds the strangers that a whole search names, at any gallery size."""

import csv
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import stats

from bioveil import calibration
from bioveil.cli import main
from bioveil.datamodules.palm.synthetic import draw_palm
from bioveil.deployment import Embedder, Gallery, embedder
from bioveil.drawing import draw_face
from bioveil.errors import BioveilError
from bioveil.recognizers import CompCode, Recognizer

LENGTH = 128


def unrelated(count):
    return F.normalize(torch.randn(count, LENGTH))


def share_named(threshold, people):
    """Exactly, since (1 + cosine) / 2 of two random directions has a beta distribution."""
    return 1 - stats.beta.cdf((1 + threshold) / 2, *[(LENGTH - 1) / 2] * 2) ** people


@pytest.mark.parametrize(("people", "least"), [(20, 0), (300, 5e-5), (4000, 2e-4)])
def test_a_search_of_any_size_names_at_most_one_stranger_in_a_hundred(people, least):
    templates = unrelated(people)
    assert least < share_named(calibration.search_threshold(templates), people) < 0.01
    assert share_named(calibration.search_threshold(templates, claimed=True), 1) < 0.001


def test_a_gallery_too_large_for_all_its_pairs_is_sampled(monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_SCORES", 1 << 20)
    assert 2e-4 < share_named(calibration.search_threshold(unrelated(4000)), 4000) < 0.01


def test_people_enrolled_under_two_names_do_not_lock_everyone_out():
    templates = unrelated(300)
    twice = torch.cat([templates, templates[:6]])
    assert calibration.search_threshold(twice) == pytest.approx(
        calibration.search_threshold(templates), abs=0.03
    )


class Pixels(Recognizer):
    """A foreign model, so it has no validation data."""

    size, mirror = 8, False

    def forward(self, images):
        return images.flatten(1)[:, :LENGTH] - 127.5


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype="u1"))


def write_others():
    for person in range(30):
        Path(f"others/p{person}").mkdir(parents=True)
        noise(person).save(f"others/p{person}/1.png")


def test_a_gallery_of_one_needs_other_people_once():
    write_others()
    model = Embedder(Pixels())
    gallery = Gallery("a.db", model)
    gallery.enroll({"Ash": [noise(100)]})
    with pytest.raises(BioveilError, match=r"holds 1\. Enrol more, or give --calibrate"):
        gallery.identify([noise(100)])
    Gallery("a.db", model, calibrate="others").enroll({"Ash": [noise(100)]}, replace=True)
    gallery.enroll({"Elm": [noise(101)]})
    owner, *strangers = gallery.identify([noise(seed) for seed in (100, *range(200, 500))])
    assert owner.name == "Ash"
    assert sum(match.name is not None for match in strangers) <= 3
    assert Gallery("a.db").read().threshold() == owner.threshold


def test_the_calibration_outlasts_the_person_who_was_enrolled_with_it():
    write_others()
    model = Embedder(Pixels())
    gallery = Gallery("a.db", model)
    gallery.enroll({"Ash": [noise(100)]})
    Gallery("a.db", model, calibrate="others").enroll({"Elm": [noise(101)]})
    before = gallery.read().threshold()
    gallery.revoke(["Elm"])
    (match,) = gallery.identify([noise(100)])
    assert (match.name, match.threshold) == ("Ash", before)


def test_a_models_own_comparison_is_used():
    model, palms = Embedder(CompCode()), [draw_palm(palm, 1, 0) for palm in range(12)]
    gallery = Gallery("a.db", model)
    gallery.enroll({f"palm {n}": [palm] for n, palm in enumerate(palms)})
    shifted = Image.fromarray(np.roll(palms[3], 8, 1))
    (match,) = gallery.identify([shifted])
    probe, enrolled = model([shifted, palms[3]]).split(1)
    assert match.name == "palm 3"
    assert match.score == pytest.approx(float(CompCode().compare(probe, enrolled)))
    assert match.score > float(probe @ enrolled.T) + 0.2


def test_one_whole_photo_is_held_at_a_time(monkeypatch):
    draw_face(1, 0).save("photo.png")
    read, photos, alive = embedder.read_image, [], []

    def counting(path):
        alive.append(sum(photo() is not None for photo in photos))
        photo = read(path)
        photos.append(weakref.ref(photo))
        return photo

    monkeypatch.setattr(embedder, "read_image", counting)
    assert len(Embedder(Pixels(), align=False)(["photo.png"] * 20)) == 20
    assert max(alive) == 0


def test_real_strangers_get_no_name_from_whole_photos(benchmarks):
    """The gallery has 20 LFW people's crops. The queries are 224×224 photos, some turned."""
    model, lfw = str(benchmarks("models/mbf.onnx")), benchmarks("lfw")
    whole = sorted(benchmarks("lfw_unaligned").glob("*/*_0001.jpg"))
    owners, strangers = whole[:4], whole[20:32]
    enrolled = [str(lfw / path.parent.name / path.name) for path in whole[:20]]
    for n, path in enumerate(owners + strangers):
        Image.open(path).resize((224, 224)).rotate(90 * (n % 4) * (n < 8)).save(f"{n}.png")
    assert main(["enroll", model, *enrolled, "--gallery=a.db"]) == 0
    queries = [f"{n}.png" for n in range(16)]
    assert main(["identify", model, *queries, "--gallery=a.db", "--csv=a.csv"]) == 0
    assert Path("a.csv").stat().st_mode & 0o777 == 0o600
    names = [row["name"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())]
    assert names == [path.parent.name for path in owners] + [""] * 12


def test_a_list_with_two_possible_labels_enrols_no_one_until_one_is_chosen(refused):
    people = [("Oak", "Red"), ("Elm", "Red"), ("Fir", "Grey")]
    lines = [f"{n}.png,{','.join(people[n // 2])}\n" for n in range(6)]
    Path("staff.csv").write_text("photo,tree,colour\n" + "".join(lines))
    for n in range(6):
        noise(n).save(f"{n}.png")
    enroll = ["enroll", f"{__name__}.Pixels", "staff.csv", "--gallery=a.db"]
    assert "--label-column" in refused(*enroll)
    assert main([*enroll, "--label-column=tree"]) == 0
    assert sorted(Gallery("a.db").names()) == ["Elm", "Fir", "Oak"]
