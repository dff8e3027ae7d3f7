"""`federation join`: an ordinary `fit` of one client, whose rounds go through the coordinator."""

import hashlib
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from flwr.app import Message as Envelope
from flwr.app import RecordDict

from bioveil import files
from bioveil.errors import BioveilError, require_at_least
from bioveil.federated import Algorithm, Local, Message, Upload, privacy
from bioveil.federated.client import Settings
from bioveil.federated.secure_sum import Masker, fewest_in_the_mean
from bioveil.federated.transports import Transport
from bioveil.nn.palm.predictor import in_head
from bioveil.results.records import read_metrics
from bioveil.runs import training
from bioveil.runs.build import Built, build
from bioveil.runs.options import Options
from bioveil.runs.spec import resolve
from bioveil.sites import credentials, wire
from bioveil.sites.ledger import Ledger
from bioveil.sites.supernode import SuperNode

SITE_FORMAT = 2
UNDEFENDED = "undefended"  # the consent to send updates without a defence
_RESTARTED = {"declined": "it has started again"}
_TOO_FEW = (
    f"secure aggregation hides nothing among fewer than {privacy.FEWEST_SUMMED} sites. It needs "
    f"more sites in each round, differential privacy, or --consent {UNDEFENDED}"
)


@dataclass(frozen=True)
class Membership:
    """The options of `bioveil federation join`, whose --help explains them."""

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
    """Take part to the end, and return the site's run folder."""
    key = credentials.private_key(member.keys, member.name)
    trust = credentials.trust(member.keys) if member.keys else None
    # W&B would get the site's losses and rates, so it has to be asked for.
    spec = resolve(Options() | {"trainer.logger": False} | options | {"data.site": member.name})
    terms = wire.terms(spec)
    built = build(spec)
    uplink = Uplink(built, terms, member)
    number, connected = uplink.record["node"], lambda node: uplink.note(node=node)
    with SuperNode(member.coordinator, key, trust, member.timeout, number, connected) as node:
        uplink.node, built.model.transport = node, uplink
        training.carry_out(built)
        uplink.report()
    return spec.folder


class _Request(NamedTuple):
    envelope: Envelope
    letter: wire.Letter
    kind: str
    done: int


class Uplink(Transport):
    """The transport of one site. Its folder's site.json says which federation it is in."""

    node: SuperNode

    def __init__(self, built: Built, terms: dict[str, Any], member: Membership) -> None:
        self._terms, self._member, self._folder = terms | wire.VERSION, member, built.spec.folder
        self._algorithm: Algorithm = built.model.algorithm
        self._settings: Settings = built.model.settings
        self._data: Any = built.datamodule
        for section, content in self._algorithm.also_sends.items():
            if section not in member.consent:
                raise BioveilError(
                    f"{self._algorithm.name} sends {content} to the coordinator. To allow that, "
                    f"add --consent {section}."
                )
        waived = UNDEFENDED in member.consent or type(self._algorithm) is Local
        self._needs_masks = not (self._settings.privacy or waived)
        if self._needs_masks and not self._settings.secure_aggregation:
            raise BioveilError(
                "This site's updates have no defence, and would give its palms away. Have every "
                "party add --model.privacy image --model.epsilon 8, or among three sites or more "
                f"--model.secure_aggregation true. To send them anyway, add --consent {UNDEFENDED}."
            )
        if built.trainer.world_size > 1 or not built.trainer.checkpoint_callbacks:
            raise BioveilError("A site trains on one device, and needs its checkpoints.")
        names = "site.json", "first.pt", "sent.pt"
        self._file, self._first, self._sent = (self._folder / name for name in names)
        new: dict[str, Any] = {"format": SITE_FORMAT, "node": 0, "secret": secrets.token_hex(32)}
        self.record = files.read_json(self._file, SITE_FORMAT) if self._file.exists() else new
        self.secret = bytes.fromhex(self.record["secret"])
        self._ledger = Ledger(self.secret, self._settings, self._data)
        self._held: _Request | None = None
        if self.record["format"] < SITE_FORMAT:
            self._upgrade()

    def note(self, **facts: object) -> None:
        if self.record | facts != self.record:
            self.record |= facts
            # Whoever has the secret can take the noise out.
            with files.replacing(self._file, secret=True) as temporary:
                temporary.write_text(json.dumps(self.record), encoding="utf-8")

    def defences(self, of_the_run: list[str]) -> list[str]:
        return privacy.defences(self._settings, self.record.get("fewest", 0), self._ledger.spent())

    def place(self, client: int) -> int:
        return int(self.record["place"])

    def start(self, untrained: Message) -> Message:
        # Round 1 has no checkpoint before it, and may have to be repeated.
        if self._first.exists():
            return dict(torch.load(self._first, weights_only=True))
        shares_head = any(map(in_head, (name for state in untrained.values() for name in state)))
        request = self._receive()
        while request.kind != "round":
            if request.kind == "start":
                self._reply(request, {"palms": self._palms() if shares_head else None}, untrained)
            else:
                self._reply(request, _RESTARTED)
            request = self._receive()
        first = request.letter.message
        if request.letter.header["palms"] not in (None, self._palms()):
            self._decline(
                request,
                "the federation shares its head, and this site's palms have other names than the "
                "first site's. Sites with different palms need --model.private_heads true",
            )
        if not wire.shapes(untrained).items() <= wire.shapes(first).items():
            self._decline(request, "this site's network has other tensors than the federation's")
        self.note(sections=list(untrained), late=request.done == self._settings.rounds)
        with files.replacing(self._first) as temporary:
            torch.save(first, temporary)
        self._held = request
        return first

    def choose(self, done: int, drawn: list[int]) -> list[int]:
        request = self._await(done)
        # A round that the coordinator has counted, and no checkpoint has, is trained again.
        header = request.letter.header
        trains = header["chosen"] if request.done == done else header["counted"] == [done]
        return [0] if trains else []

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
                upload = self._cleared(request, uploads[0]._replace(client=self.place(0)))
                if settings.secure_aggregation:
                    masker = Masker(algorithm, server, upload, done)
                header = {"size": upload.size, "spent": self._ledger.spent()}
                self._reply(request, header, None if masker else upload.message)
            request = self._receive(done)
        if request.done > done + 1 and not self.is_late():
            print(f"Round {done + 1} ended without this site, which goes on.", file=sys.stderr)
        self._held = request
        return request.letter.message

    def is_late(self) -> bool:
        return bool(self.record["late"])

    def report(self) -> None:
        """Answer the last request, with the site's test rates unless it keeps them."""
        if self.record.get("reported"):
            return
        entry = read_metrics(self._folder)["sets"].get(self._data.set_name, {})
        # Rates depend on what the site has learned without noise.
        uncovered = self._settings.privacy and "rates" not in self._member.consent
        rates = {} if self._member.keep_rates or uncovered else entry.get("rates", {})
        sent = {
            name.partition("/")[2]: [rate["value"], rate["low"], rate["high"]]
            for name, rate in rates.items()
            if name.count("/") == 1 or name.endswith("open-set/same-device eer")
        }
        header = {"rates": sent, "flags": entry.get("flags", []) if sent else []}
        while not self._reply(self._await(self._settings.rounds), header):
            self._held = None
        self.note(reported=True)
        for file in self._first, self._sent:
            file.unlink(missing_ok=True)

    def _upgrade(self) -> None:
        """Release 0.2.0 kept no ledger, and took secure aggregation between two for a defence."""
        rounds = self._settings.rounds
        if self._sent.exists():
            rounds = torch.load(self._sent, weights_only=True)["done"] + 1
        if self.record.get("late") is False and type(self._algorithm) is not Local:
            for done in range(rounds):
                self._ledger.charge(done)
            self.note(fewest=0)
        self.note(format=SITE_FORMAT)

    def _cleared(self, request: _Request, upload: Upload) -> Upload:
        """The upload as it may leave, once it is in the ledger."""
        for section in upload.message.keys() - self.record["sections"] - set(self._member.consent):
            self._decline(request, f"it would send more than a model without --consent {section}")
        done = request.done
        if not any(upload.message.values()):
            return upload
        if not self._settings.privacy:
            self._ledger.charge(done)
            return upload
        # A round's first upload is the one that is repeated, or two could cancel their noise.
        sent = torch.load(self._sent, weights_only=True) if self._sent.exists() else {}
        if sent.get("done") != done:
            sent = {"done": done, "size": upload.size, "message": upload.message}
            with files.replacing(self._sent) as temporary:
                torch.save(sent, temporary)
        self._ledger.charge(done, wire.to_bytes(sent["message"]))
        return upload._replace(size=sent["size"], message=sent["message"])

    def _await(self, done: int) -> _Request:
        """The request of the round after `done` others, or of a later one."""
        while self._held is None or self._held.done < done:
            request = self._receive(done)
            if request.kind == "round":
                self._held = request
            else:
                self._reply(request, _RESTARTED)
        return self._held

    def _receive(self, done: int = 0) -> _Request:
        if "id" not in self.record:
            print(f"Waiting for the coordinator at {self._member.coordinator}.", file=sys.stderr)
        envelope, content = self.node.receive()
        letter = wire.unpack(content)
        header = letter.header
        request = _Request(envelope, letter, header.get("kind", ""), header.get("done", 0))
        changed = wire.differences(self._terms, header["terms"], "at the coordinator")
        if changed:
            self._decline(request, f"its version or options differ: {wire.printable(changed)}")
        if self.record.get("id", header["id"]) != header["id"] or request.done < done:
            self._decline(
                request,
                "its folder is of another federation, or is ahead of the coordinator's. It needs "
                "another --out",
            )
        if self._needs_masks and header["drawn"] < privacy.FEWEST_SUMMED:
            self._decline(request, _TOO_FEW)
        if "id" not in self.record and header["counted"] and request.done < self._settings.rounds:
            self._decline(
                request,
                "it took part from another folder, which holds its state. It needs that --out, or "
                "else a new name",
            )
        self.note(id=header["id"], place=header["place"])
        return request

    def _answer_mask(self, request: _Request, masker: Masker | None) -> None:
        if masker is None:
            self._reply(request, _RESTARTED)
            return
        try:
            fewest = fewest_in_the_mean(request.letter.records)
            if fewest is not None:
                if self._needs_masks and fewest < privacy.FEWEST_SUMMED:
                    self._decline(request, _TOO_FEW)
                self.note(fewest=min(fewest, self.record.get("fewest", fewest)))
            answer = masker.answer(request.letter.records)
        except (ValueError, LookupError) as error:  # Flower's, as for a stage out of turn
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
        payload, limit = wire.payload(message, records), request.letter.header["limit"]
        megabytes = sum(len(array.data) for array in payload.values()) / 1e6
        if megabytes > limit:
            self._decline(
                request, f"its update has {megabytes:.3g} MB, and --max-update is {limit}"
            )
        return self.node.reply(request.envelope, wire.pack(header, payload))

    def _decline(self, request: _Request, reason: str) -> NoReturn:
        self._reply(request, {"declined": reason})
        raise BioveilError(f"The site {self._member.name} cannot take part, because {reason}.")

    def _palms(self) -> str:
        return hashlib.sha256(ascii(self._data.palm_names).encode()).hexdigest()
