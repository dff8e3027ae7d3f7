"""`federation join`: an ordinary `fit` of one client, whose rounds go through the coordinator."""

import hashlib
import json
import secrets
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from flwr.app import Message as Envelope
from flwr.app import RecordDict

from bioveil import files
from bioveil.errors import BioveilError, require_at_least
from bioveil.experiments import training
from bioveil.experiments.experiment import Experiment, parse
from bioveil.experiments.options import Options
from bioveil.federated import Algorithm, Message, Upload
from bioveil.federated.client import Settings
from bioveil.federated.secure_sum import Masker
from bioveil.federated.transports import Transport
from bioveil.nn.palm.predictor import in_head
from bioveil.runs.records import read_metrics
from bioveil.sites import credentials, updates, wire
from bioveil.sites.supernode import SuperNode

SITE_FORMAT = 1


@dataclass(frozen=True)
class Membership:
    """`bioveil federation join --help` explains each."""

    name: str
    coordinator: str
    keys: Path | None = None
    consent: Sequence[str] = ()
    keep_rates: bool = False
    timeout: float = 3600

    def __post_init__(self) -> None:
        require_at_least("--", 0, timeout=self.timeout)
        credentials.check_names([self.name])
        credentials.require_keys(self.keys, self.coordinator)


def join(options: Options, member: Membership) -> Path:
    """Returns the site's run folder."""
    key = credentials.private_key(member.keys, member.name)
    trust = credentials.trust(member.keys) if member.keys else None
    # W&B would get the site's losses and rates, so it has to be asked for.
    cli = parse("fit", Options() | {"trainer.logger": False} | options | {"data.site": member.name})
    uplink = Uplink(cli, member)
    number, connected = uplink.record["node"], lambda node: uplink.note(node=node)
    with SuperNode(member.coordinator, key, trust, member.timeout, number, connected) as node:
        uplink.node, cli.model.transport = node, uplink
        training.carry_out(cli)
        uplink.report()
    return cli.folder.path


class _Request(NamedTuple):
    envelope: Envelope
    letter: wire.Letter
    kind: str
    done: int


class Uplink(Transport):
    """The transport of one site. Its folder's site.json says which federation it is in."""

    node: SuperNode

    def __init__(self, cli: Experiment, member: Membership) -> None:
        self._terms, self._cli, self._member = wire.terms(cli), cli, member
        self._require_consent(cli.model.algorithm.also_sends)
        if cli.trainer.world_size > 1 or not cli.trainer.checkpoint_callbacks:
            raise BioveilError("A site trains on one device, and needs its checkpoints.")
        names = "site.json", "first.pt", "sent.pt"
        self._file, self._first, self._sent = (cli.folder.path / name for name in names)
        new: dict[str, Any] = {"format": SITE_FORMAT, "node": 0, "secret": secrets.token_hex(32)}
        self.record = files.read_json(self._file, SITE_FORMAT) if self._file.exists() else new
        self.secret = bytes.fromhex(self.record["secret"])
        self._held: _Request | None = None

    def note(self, **facts: object) -> None:
        if (record := self.record | facts) != self.record:
            self.record = record
            with files.replacing(self._file) as temporary:
                temporary.touch(0o600)  # whoever has the secret can take the noise out
                temporary.write_text(json.dumps(record), encoding="utf-8")

    def place(self, client: int) -> int:
        return int(self.record["place"])

    def start(self, untrained: Message) -> Message:
        # Round 1 has no checkpoint before it, and may have to be repeated.
        if self._first.exists():
            return dict(torch.load(self._first, weights_only=True))
        shares_head = any(map(in_head, (name for state in untrained.values() for name in state)))
        while (request := self._receive()).kind != "round":
            if request.kind == "start":
                self._reply(request, {"palms": self._palms() if shares_head else None}, untrained)
            else:
                self._reply(request, {"declined": "it has started again"})
        first = request.letter.message
        if request.letter.header["palms"] not in (None, self._palms()):
            self._decline(
                request,
                "the federation shares its head, and this site's palms have other names than the "
                "first site's. Sites with different palms need --model.private_heads true",
            )
        if not updates.shapes(untrained).items() <= updates.shapes(first).items():
            self._decline(request, "this site's network has other tensors than the federation's")
        self.note(sections=list(untrained), late=request.done == self._cli.model.settings.rounds)
        with files.replacing(self._first) as temporary:
            torch.save(first, temporary)
        self._held = request
        return first

    def choose(self, done: int, drawn: list[int]) -> list[int]:
        request = self._await(done)
        # A round that the coordinator has counted, and no checkpoint has, is trained again.
        header = request.letter.header
        return [0] * (header["chosen"] if request.done == done else header["counted"] == [done])

    def exchange(
        self,
        algorithm: Algorithm,
        settings: Settings,
        done: int,
        server: Message,
        uploads: Sequence[Upload],
        clients: int,
    ) -> Message:
        request, masker = self._await(done), None
        while request.done == done or request.kind != "round":
            if request.kind == "mask":
                self._answer_mask(request, masker if request.done == done else None)
            elif not (request.letter.header["chosen"] and uploads):
                self._reply(request, {})
            else:
                upload = uploads[0]._replace(client=self.place(0))
                upload = self._once(upload, done) if settings.privacy else upload
                strays = upload.message.keys() - self.record["sections"]
                self._require_consent(dict.fromkeys(strays, "more than a model"))
                if settings.secure_aggregation:
                    masker = Masker(algorithm, server, upload, done)
                self._reply(request, {"size": upload.size}, None if masker else upload.message)
            request = self._receive(done)
        if request.done > done + 1 and not self.is_late():
            warnings.warn(f"This site has missed the model of round {done + 1}.", stacklevel=2)
        self._held = request
        return request.letter.message

    def is_late(self) -> bool:
        return bool(self.record["late"])

    def report(self) -> None:
        """Answer the last request, with the site's test rates unless it keeps them."""
        if self.record.get("reported"):
            return
        rounds, data = self._cli.model.settings.rounds, self._cli.datamodule
        entry = read_metrics(self._cli.folder.path)["sets"].get(data.set_name, {})
        # They depend on what the site has learned without noise.
        uncovered = self._cli.model.settings.privacy and "rates" not in self._member.consent
        sent = {
            name.partition("/")[2]: [rate[key] for key in ("value", "low", "high")]
            for name, rate in (
                {} if self._member.keep_rates or uncovered else entry.get("rates", {})
            ).items()
            if name.count("/") == 1 or name.endswith("open-set/same-device eer")
        }
        header = {"rates": sent, "flags": entry.get("flags", []) if sent else []}
        while not self._reply(self._await(rounds), header):
            self._held = None
        self.note(reported=True)
        for file in self._first, self._sent:
            file.unlink(missing_ok=True)

    def _once(self, upload: Upload, done: int) -> Upload:
        """A round's first upload is the one that is repeated, or two could cancel their noise."""
        sent = torch.load(self._sent, weights_only=True) if self._sent.exists() else {}
        if sent.get("done") != done:
            sent = {"done": done, "size": upload.size, "message": upload.message}
            with files.replacing(self._sent) as temporary:
                torch.save(sent, temporary)
        return upload._replace(size=sent["size"], message=sent["message"])

    def _await(self, done: int) -> _Request:
        """The request of the round after `done` others, or of a later one."""
        while self._held is None or self._held.done < done:
            if (request := self._receive(done)).kind == "round":
                self._held = request
            else:
                self._reply(request, {"declined": "it has started again"})
        return self._held

    def _receive(self, done: int = 0) -> _Request:
        if "id" not in self.record:
            print(f"Waiting for the coordinator at {self._member.coordinator}.", file=sys.stderr)
        envelope, content = self.node.receive()
        letter = wire.unpack(content)
        header = letter.header
        request = _Request(envelope, letter, header.get("kind", ""), header.get("done", 0))
        if changed := wire.differences(self._terms, header["terms"], "at the coordinator"):
            self._decline(request, f"its version or options differ: {updates.printable(changed)}")
        if self.record.get("id", header["id"]) != header["id"] or request.done < done:
            self._decline(
                request,
                "its folder is of another federation, or is ahead of the coordinator's. It needs "
                "another --out",
            )
        if (
            "id" not in self.record
            and header["counted"]
            and request.done < self._terms["trainer.max_epochs"]
        ):
            self._decline(
                request,
                "it took part from another folder, which holds its state. It needs that --out, or "
                "else a new name",
            )
        self.note(id=header["id"], place=header["place"])
        return request

    def _answer_mask(self, request: _Request, masker: Masker | None) -> None:
        if masker is None:
            self._reply(request, {"declined": "it has started again"})
            return
        try:
            answer = masker.answer(request.letter.records)
        except (
            ValueError,
            LookupError,
        ) as error:  # Flower's, for a stage out of turn or too few sites
            self._reply(request, {"declined": str(error)})
        else:
            self._reply(request, {}, records=answer)

    def _reply(
        self,
        request: _Request,
        header: dict[str, Any],
        message: Message | None = None,
        records: RecordDict | None = None,
    ) -> bool:
        content = wire.pack(header, message, records)
        megabytes, limit = wire.size(content) / 1e6, request.letter.header["limit"]
        if megabytes > limit and "declined" not in header:
            self._decline(
                request, f"its update has {megabytes:.3g} MB, and --max-update is {limit}"
            )
        return self.node.reply(request.envelope, content)

    def _decline(self, request: _Request, reason: str) -> NoReturn:
        self._reply(request, {"declined": reason})
        raise BioveilError(f"The site {self._member.name} cannot take part, because {reason}.")

    def _require_consent(self, sections: dict[str, str]) -> None:
        for section, content in sections.items():
            if section not in self._member.consent:
                raise BioveilError(
                    f"{self._cli.model.method} sends {content} to the coordinator. To allow that, "
                    f"add --consent {section}."
                )

    def _palms(self) -> str:
        return hashlib.sha256(ascii(self._cli.datamodule.palm_names).encode()).hexdigest()
