import csv
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import SMALL_PALMS
from sklearn.metrics.pairwise import cosine_similarity

from bioveil.cli import main
from bioveil.datamodules.palm.synthetic import draw_palm
from bioveil.deployment import Embedder, Gallery
from bioveil.drawing import draw_face
from bioveil.errors import BioveilError
from bioveil.protection import PolyProtect, SignProjection, draw_key, polyprotect, protect

NAMES = "Zoë", "=Birch", "Cedar"
FILES = "--gallery=gallery.db", "--keys=secret/keys.db"


@pytest.fixture(scope="module")
def model(finished_run):
    return Embedder(finished_run)


@pytest.fixture
def people():
    found = {}
    for number, name in enumerate(NAMES):
        Path("people", name).mkdir(parents=True)
        found[name] = [Path("people", name, "1.png")]
        draw_face(2 * number + 1, 0).save(found[name][0])
    return found


def rows(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


def answers(command, model, *arguments):
    assert (
        main([command, str(model), *map(str, arguments), *FILES, "--fmr=0.05", "--csv=a.csv"]) == 0
    )
    with Path("a.csv").open() as file:
        return list(csv.DictReader(file))


def test_photos_get_the_embeddings_that_the_run_evaluated(model, finished_run):
    saved = np.load(finished_run / "embeddings/synthetic.npz")
    photos = [draw_face(*map(int, file.split("/"))) for file in saved["files"]]
    np.testing.assert_allclose(model(photos), saved["embeddings"], atol=1e-5)


@pytest.mark.parametrize("mode", [[], ["--key-per-person"]])
def test_scores_and_thresholds_are_polyprotects_under_the_stored_keys(
    model, finished_run, people, mode
):
    assert main(["enroll", str(finished_run), "people", *FILES, "--overlap=4", *mode]) == 0
    assert Path("secret/keys.db").stat().st_mode & 0o777 == 0o600
    stored = Gallery("gallery.db", keys="secret/keys.db").read()
    assert len(stored.keys) == (3 if mode else 1)
    keys = dict(zip(stored.names, cycle(stored.keys)))

    draw_face(5, 1).save("query.png")
    query, validation = model(["query.png"]), np.load(finished_run / "embeddings/val.npz")
    protected = {n: polyprotect(torch.cat([query, model(people[n])]), *keys[n], 4) for n in NAMES}
    scores = {name: cosine_similarity(both)[0, 1] for name, both in protected.items()}
    (found,) = answers("identify", finished_run, "query.png")
    nearest = max(scores, key=scores.get)
    assert (found["nearest"].lstrip("'"), float(found["score"])) == (
        nearest,
        pytest.approx(scores[nearest], abs=1e-5),
    )
    (claimed,) = answers("verify", finished_run, "query.png", "--name=ZOE\u0308")
    assert float(claimed["score"]) == pytest.approx(scores["Zoë"], abs=1e-5)
    assert bool(claimed["name"]) == (scores["Zoë"] > float(claimed["threshold"]))

    templates = polyprotect(torch.from_numpy(validation["embeddings"]), *keys["Zoë"], 4)
    different = validation["identities"][:, None] < validation["identities"]
    strangers = np.sort(cosine_similarity(templates)[different])
    assert len(strangers) == 150  # of which seven may lie above the threshold
    assert float(claimed["threshold"]) == pytest.approx(strangers[-8], abs=1e-5)


def test_a_gallery_of_signs_scores_by_the_bits_that_agree(model, finished_run, people, refused):
    enroll = ["enroll", str(finished_run), "people", *FILES, "--protection=Signs"]
    assert "leave it out with signs" in refused(*enroll, "--overlap=2")
    assert main([*enroll, "--key-per-person"]) == 0
    assert "cannot change" in refused(*enroll, "--replace", "--protection=polyprotect")
    draw_face(5, 1).save("query.png")
    gallery = Gallery("gallery.db", model, "secret/keys.db")
    key = gallery.read().keys[gallery.names().index("Cedar")]
    both = model(["query.png", *people["Cedar"]])
    query, enrolled = both @ SignProjection().projection(key, both.shape[1]).T >= 0
    (claimed,) = answers("verify", finished_run, "query.png", "--name=Cedar")
    differing = float((query != enrolled).float().mean())
    assert float(claimed["score"]) == pytest.approx(1 - 2 * differing, abs=5e-3)
    assert answers("identify", finished_run, *people["Cedar"])[0]["name"] == "Cedar"


def test_no_match_is_an_answer_and_an_unreadable_photo_loses_no_other(model, people):
    gallery = Gallery("gallery.db", model)
    gallery.enroll(people)
    Path("cut.png").write_text("")
    strangers = [draw_face(person, 0) for person in range(101, 141, 2)]
    cut, known, *rest = gallery.identify(["cut.png", *people["Cedar"], *strangers], fmr=0.01)
    assert (cut.name, known.name) == (None, "Cedar")
    assert "Cannot read cut.png" in cut.problem
    assert any(each.name is None and each.score <= each.threshold for each in rest)
    with pytest.raises(BioveilError, match="150 non-mated pairs, too few"):
        gallery.identify(people["Cedar"], fmr=0.001)
    with pytest.raises(BioveilError, match=r"from 10 people up.*--calibrate"):
        gallery.identify(people["Cedar"])


def test_crypten_gives_the_plain_answers(model, people):
    gallery = Gallery("gallery.db", model)
    gallery.enroll(people)
    photos = [draw_face(person, 1) for person in (1, 3, 5)]
    plain, secure = (gallery.identify(photos, fmr=0.05, secure=each) for each in (False, True))
    assert [m.nearest for m in secure] == [m.nearest for m in plain]
    assert [m.score for m in secure] == pytest.approx([m.score for m in plain], abs=1e-4)


def test_no_key_makes_unrelated_templates_alike():
    scheme, unrelated = PolyProtect(), torch.randn(200, 512)
    offset = lambda key: protect(scheme, unrelated, key).mean(0).square().sum()  # noqa: E731
    assert offset(torch.tensor([[1, 100, 2, 3, 4], [1, 2, 3, 4, 5]])) > 0.25
    assert max(offset(draw_key(scheme, 512)) for _ in range(50)) < 0.04


def test_writers_at_once_lose_nothing_and_share_one_key(model):
    def enroll(person):
        photos = {f"p{person}": [draw_face(person, 0)]}
        Gallery("gallery.db", model).enroll(photos, protection=PolyProtect())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(enroll, range(8)))
    stored = Gallery("gallery.db").read()
    assert (len(stored.names), len(stored.keys)) == (8, 1)


def test_a_writer_that_is_killed_midway_leaves_the_gallery_as_it_was(model, people):
    gallery = Gallery("gallery.db", model)
    gallery.enroll(people)
    before = Path("gallery.db").read_bytes()
    crash = """if True:
        import os, sqlite3
        db = sqlite3.connect("gallery.db")
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE people SET record = zeroblob(100000)")
        os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", crash], check=False)
    assert Path("gallery.db").read_bytes() != before
    assert gallery.identify(people["Cedar"], fmr=0.05)[0].score == pytest.approx(1, abs=1e-5)


def test_mistakes_are_named_and_change_nothing(finished_run, people, refused):
    run, photo = str(finished_run), people["Cedar"][0]
    assert main(["enroll", run, "people", *FILES, "--key-per-person", "--overlap=4"]) == 0
    before = Path("gallery.db").read_bytes()
    Path("people/Dune").mkdir()
    Path("people/Dune/cut.png").write_text("")
    shutil.copy(finished_run / "checkpoints/best.ckpt", "alone.ckpt")
    saved = torch.load("alone.ckpt", weights_only=True)
    saved["state_dict"]["noise.loc"] += 1
    torch.save(saved, "other.ckpt")
    mistakes = {
        "Cannot read people/Dune/cut.png": ["enroll", run, "people", "--replace"],
        "enrolled already": ["enroll", run, photo, "--name=CEDAR"],
        "Whose are the photos": ["enroll", run, photo],
        "cannot change": ["enroll", run, photo, "--name=Elm", "--overlap=2"],
        "another checkpoint": ["identify", "other.ckpt", photo],
        "needs validation data": ["identify", "alone.ckpt", photo, "--fmr=0.1"],
        "cannot calibrate itself": ["identify", "alone.ckpt", photo],
        "reads as an answer": ["enroll", run, photo, "--name=No  Match"],
        "needs one key": ["identify", run, photo, "--secure"],
        "No Elm is enrolled": ["revoke", "Cedar", "Elm"],
        "would overwrite": ["identify", run, photo, "--csv=secret/keys.db"],
    }
    for message, command in mistakes.items():
        assert message in refused(*command, *FILES)
    assert "lacks keys" in refused("enroll", run, photo, "--name=Elm", "--gallery=gallery.db")
    assert "not a database" in refused("enroll", run, photo, "--name=Elm", "--gallery=alone.ckpt")
    assert "not a bioveil gallery" in refused("revoke", "--all", "--gallery=secret/keys.db")
    Path("secret/keys.db").chmod(0o644)
    assert "Others can open" in refused("identify", run, photo, *FILES)
    assert Path("gallery.db").read_bytes() == before
    rows("gallery.db", "PRAGMA user_version = 3")
    assert "Upgrade bioveil" in refused("identify", run, photo, *FILES)


def test_palms_enrol_under_one_clients_model(refused):
    assert main(["fit", "-c", "palm/demo", "-c", "palm/fedavg", *SMALL_PALMS, "--out=run"]) == 0
    for palm, shot in np.ndindex(8, 2):
        folder = Path("enrolled" if palm < 2 else "others", str(palm))
        folder.mkdir(parents=True, exist_ok=True)
        draw_palm(50 + palm, 1, shot).save(folder / f"{shot}.png")
    assert "--client one of: A-flash, A-daylight" in refused("enroll", "run", "enrolled", *FILES)
    photos = "enrolled/0/0.png", "enrolled/1/0.png", "--client=a-daylight"
    assert main(["enroll", "run", *photos, *FILES]) == 0
    assert [each["name"] for each in answers("identify", "run", *photos, "--calibrate=others")] == [
        "0",
        "1",
    ]


def test_folders_of_one_name_are_not_taken_for_one_person(refused):
    for person, site in enumerate(["north", "south"]):
        Path(site, "001").mkdir(parents=True)
        draw_face(person, 0).save(f"{site}/001/1.png")
    assert "may be two people" in refused("enroll", "run", "north", "south", *FILES)
