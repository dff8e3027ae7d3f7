"""Face recognisers: those that train here, and those that came trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch.utilities import rank_zero_warn

from bioveil import callbacks, files
from bioveil.components import is_own
from bioveil.datamodules import BSDSDataModule, PalmDataModule
from bioveil.errors import BioveilError
from bioveil.experiments import scores
from bioveil.experiments.tasks.base import ONE_KIND, Facts, Task
from bioveil.foreign import model_file
from bioveil.lightning_modules import AdaptedRecognizer, FaceRecognizer
from bioveil.metrics.protocols import UNCHECKED
from bioveil.recognizers import Pretrained
from bioveil.runs.folder import RunFolder


class FaceTask(Task):
    kind = "face"
    model: ClassVar[Any] = FaceRecognizer
    scorers: ClassVar = {
        "verification": (
            callbacks.Verification | None,
            {"class_path": "bioveil.callbacks.Verification"},
        ),
        "identification": (
            callbacks.Identification | None,
            {
                "class_path": "bioveil.callbacks.Identification",
                "init_args": {"protection": {"class_path": "bioveil.protection.PolyProtect"}},
            },
        ),
        "groups": (callbacks.Groups | None, None),
        "matching": (callbacks.SecureMatching | None, None),
        "umap": (callbacks.Umap | None, None),
        "retrieval": (callbacks.Retrieval | None, None),
        "channels": (callbacks.Channels | None, None),
    }
    links: ClassVar[dict[str, str]] = {"data.init_args.image_size": "image_size"}
    evaluation = callbacks.Evaluation
    monitor = "val/eer", "min"
    unprotected = "face/arcface"
    resumes_within_epochs = True

    def method(self, model: Any) -> str:
        protection = model.protection
        return type(protection).__name__ if is_own(protection) else str(protection.row)

    def check(self, command: str, cli: Any) -> None:
        if isinstance(data := cli.datamodule, PalmDataModule | BSDSDataModule):
            raise BioveilError(f"A face model cannot use {type(data).__name__}. {ONE_KIND}")
        for stage in self.stages(cli) if command == "fit" else []:
            for each in data.evaluation_sets(stage):
                for note, names in each.notes.items():
                    listed = ", ".join(names[:5])
                    rank_zero_warn(f"{each.name}: {len(names)} names {note}: {listed}")
        tests = command == "test" or (command == "fit" and "test" in self.stages(cli))
        if tests and (groups := cli.config_init["groups"]):
            groups.check(data.evaluation_sets("test"))
            if groups.threshold == "val" and not (self.trains or data.train):
                raise BioveilError("--groups.threshold val needs other people: give --calibrate.")
        elif tests and getattr(data, "groups", None):
            rank_zero_warn("--data.groups gives no rates without --groups.threshold.")

    def stages(self, cli: Any) -> list[str]:
        return super().stages(cli)[: 1 + bool(cli.datamodule.benchmarks)]

    def validates(self, options: Any) -> bool:
        return options["verification"] is not None

    def sets(self, data: Any, stage: str) -> Facts:
        return {each.name: each.facts() for each in data.evaluation_sets(stage)}

    def start(self, cli: Any, prerequisite: Path | None) -> None:
        if not isinstance(cli.model, FaceRecognizer) or not cli.config["start_from"]:
            return super().start(cli, prerequisite)
        source = RunFolder(Path(cli.config["start_from"]).expanduser())
        saved = files.read_checkpoint(source.chosen_checkpoint(), "--start_from")
        # The new run would not know whom the weights have seen, and could test on them.
        if source.read_record()["data"] != cli.datamodule.describe():
            raise BioveilError(
                f"--start_from {source.path} was trained on other data than this run's."
            )
        return cli.model.take_weights(saved)

    def evaluate(self, cli: Any, stage: str, checkpoint: Path | None, reuse: bool) -> None:
        data, named = cli.datamodule, cli.datamodule.benchmarks
        saved = scores.saved_sets(cli, stage, checkpoint) if reuse else []
        done = {each.dataset.name for each in saved}
        if not saved or (stage == "test" and set(named) - done):
            data.benchmarks = {name: path for name, path in named.items() if name not in done}
            try:
                super().evaluate(cli, stage, checkpoint, reuse)
            finally:
                data.benchmarks = named
        for each in saved if cli.trainer.is_global_zero else []:
            scores.score(cli, each, cli.folder)

    def variants(self, sets: Sequence[str], usual: str, found: dict[str, str]) -> Facts:
        return {"": {"data.benchmarks": found}}


class AdaptedTask(FaceTask):
    model = AdaptedRecognizer

    def identity(self, model: Any) -> dict[str, Any]:
        return {name: model.hparams[name] for name in ("fingerprint", "teacher_name")}

    def adapt(self, cli: Any) -> None:
        if Path(model_file.split(cli.model.hparams["teacher"])[0]).is_file():
            cli.model.need_teacher()  # which refuses another than the run's
        cli.datamodule.caveats = cli.model.caveats

    def start(self, cli: Any, prerequisite: Path | None) -> None:
        cli.model.need_teacher()
        super().start(cli, prerequisite)


class PretrainedTask(FaceTask):
    """`fit` only evaluates. It validates if the data names a training set to hold people out of."""

    model = Pretrained
    links: ClassVar[dict[str, str]] = {}
    trains = False

    def method(self, model: Any) -> str:
        return str(model.hparams["name"])

    def identity(self, model: Any) -> dict[str, Any]:
        return {name: model.hparams[name] for name in ("fingerprint", "name")}

    def adapt(self, cli: Any) -> None:
        data, recognizer = cli.datamodule, cli.model.load()
        data.image_size = recognizer.size
        held_out = self.describe(data).get("fingerprint")
        seen = [*recognizer.seen, *(data.validation_names() if held_out else ())]
        data.load_state_dict({"fingerprint": held_out, "seen": seen})
        data.caveats = (*[UNCHECKED] * (not recognizer.seen), *recognizer.caveats)

    def own_classes(self, model: Any) -> list[str]:
        return []  # its name is the row's

    def stages(self, cli: Any) -> list[str]:
        return super().stages(cli)[not self.describe(cli.datamodule) :]

    def describe(self, data: Any) -> dict[str, Any]:
        return super().describe(data) if data.train else {}
