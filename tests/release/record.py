"""Records tiny results of each stored format, from drawn data.

Run it in an empty folder with the release installed: `python record.py`. It leaves an archive named
after the version. A release's archive is never recorded again, and git has each earlier recorder.
"""

import itertools
import os
import subprocess
import sys
import tarfile
from pathlib import Path

SUPPORT = str(Path(__file__).absolute().parents[1] / "support")
sys.path.insert(0, SUPPORT)
os.environ["PYTHONPATH"] = os.pathsep.join([*os.environ.get("PYTHONPATH", "").split(), SUPPORT])
os.environ.update(WANDB_MODE="offline", OMP_NUM_THREADS="1")

import yaml  # noqa: E402
from fakes import write_lfw, write_people  # noqa: E402
from foreign_models import write_onnx  # noqa: E402
from launcher import Launcher  # noqa: E402
from PIL import ImageOps  # noqa: E402
from released_commands import RUNS, SITE, TABLE  # noqa: E402

from bioveil import __version__  # noqa: E402
from bioveil.cli import main  # noqa: E402
from bioveil.datamodules.face.drawing import draw_face  # noqa: E402
from bioveil.datamodules.palm.synthetic import draw_palm  # noqa: E402

SITE_CONFIG = """
model:
  class_path: bioveil.lightning_modules.Federation
  init_args:
    {backbone: resnet18-narrow, weights: null, edges: null, edge_backbone: vgg-narrow, threads: 1,
     momentum: 0}
data:
  class_path: bioveil.datamodules.PalmDataModule
  init_args: {root: data, folder: palms, image_size: 16, batch_size: 4, open_palms: 2}
drift: null
trainer: {max_epochs: 2, devices: 1, accelerator: cpu, logger: false, enable_model_summary: false}
"""


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0, arguments


def in_this_process(command, real=subprocess.run, **options):
    is_job = list(command[1:3]) == ["-m", "bioveil"]
    return run(*command[3:]) if is_job else real(command, **options)


def write_inputs():
    write_onnx("model.onnx")
    write_lfw(Path("data/lfw"))
    write_people(Path("data/train"), [f"Tree{letter}" for letter in "abcdefgh"])
    for person, name in enumerate(["Ash", "Birch"]):
        Path("people", name).mkdir(parents=True)
        Path("photos", name).mkdir(parents=True)
        face = draw_face(2 * person + 1, 0)
        face.save(f"people/{name}/1.png")
        ImageOps.expand(face, 24, "grey").save(f"photos/{name}/1.png")
    for palm, session, shot in itertools.product(range(5), (1, 2), range(3)):
        file = Path(f"data/palms/north/{palm}/session{session}/{shot}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        draw_palm(palm, session, shot).resize((16, 16)).save(file)
    Path("site.yaml").write_text(yaml.safe_dump(yaml.safe_load(SITE_CONFIG)))


def record_galleries(face, palm):
    others = "--calibrate=data/train"
    galleries = {
        "default": (face, [], []),
        "signs": (face, ["--protection=signs", "--key-per-person"], []),
        "foreign": ("model.onnx", [], [others]),
        "palms": (palm, ["--client=north"], ["--client=north", others]),
    }
    for name, (model, enrolling, asking) in galleries.items():
        files = f"--gallery={name}.db", f"--keys={name}.keys"
        run("enroll", model, "people", *files, *enrolling)
        run("identify", model, "people", *files, *asking, "--fmr=0.1", f"--csv={name}.csv")
        run("backup", f"{name}.backup", *files)


def record_sites():
    """A private federation that has finished, and a plain one whose coordinator died."""
    run("federation", "keys", "coordinator", "north", "--keys=keys")
    launcher = Launcher(Path("..").absolute())
    private = "--model.batch_norm=local", "--model.privacy=site", "--model.epsilon=8"
    for name, options, dies in ("finished", private, ""), ("stopped", (), "aggregate 2"):
        serve = "serve", "--listen=127.0.0.1:17470", "--sites", "north", f"--out={name}/coordinator"
        join = "join", "north", "--coordinator=127.0.0.1:17470", f"--out={name}/north"
        coordinator = launcher.start("federation", *serve, *SITE, *options, DIES=dies)
        site = launcher.start("federation", *join, *SITE, *options)
        assert coordinator.wait() == (-9 if dies else 0), coordinator.output + site.output
        if dies:
            site.stop()
        site.wait()
    launcher.close()


def record():
    Path("results").mkdir()
    os.chdir("results")
    write_inputs()
    subprocess.run = in_this_process
    for name, command in RUNS.items():
        run(*command, f"--{'out' if name == 'foreign' else 'runs'}={name}")
    run(*TABLE)
    (face,), (palm,) = Path("face").iterdir(), Path("adaptpfl").iterdir()
    run("sweep", "polyprotect-window", f"--run={face}", "--count=2", "--out=sweep")
    run("export", face, "export")
    run("export", palm, "palm-export", "--client=north")
    Path("palm-export/model.onnx").unlink()  # a second copy of the network
    run("prepare", "faces", "photos", "crops")
    run("prepare", "faces", "photos", "records", "--records")
    run("party", "certificates", "party")
    record_galleries(face, palm)
    record_sites()
    for path in [*Path().rglob("figures/*.png"), *Path().rglob("*.html"), *Path().rglob(".lock")]:
        path.unlink()  # plots are drawn again, and would double the size
    with tarfile.open(f"../{__version__}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(".")


if __name__ == "__main__":
    record()
