"""What the coordinator and a site send and accept: JSON and tensors, and never code."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto import recorddict_pb2

from bioveil import __version__
from bioveil.errors import BioveilError
from bioveil.federated.client import Message
from bioveil.federated.privacy import Spent
from bioveil.lightning_modules import Federation
from bioveil.runs import identity
from bioveil.runs.spec import RunSpec

WIRE_FORMAT = 2
VERSION = {"bioveil's version": f"{__version__}, wire format {WIRE_FORMAT}"}
_MOST_IMAGES, _MOST_RATES, _LONGEST_TEXT = 10**9, 100, 500


class Letter(NamedTuple):
    """A JSON header, named tensors, and the records of secure aggregation."""

    header: dict[str, Any]
    message: Message
    records: RecordDict


def pack(header: Mapping[str, Any], payload: ArrayRecord | None = None) -> RecordDict:
    text = ConfigRecord({"json": json.dumps(header)})
    return RecordDict({"header": text, "payload": payload or ArrayRecord()})


def payload(message: Message | None = None, records: RecordDict | None = None) -> ArrayRecord:
    """All that can be large, as Flower's arrays, which it sends in chunks.

    A model is one array, since each array costs two requests of its own.
    """
    parts = {}
    if message:
        parts["sections"] = json.dumps(list(message)).encode()
        parts["tensors"] = to_bytes(message)
    if records:
        parts["records"] = recorddict_to_proto(records).SerializeToString()
    arrays = {name: Array("uint8", (len(data),), "bytes", data) for name, data in parts.items()}
    return ArrayRecord(arrays)


def unpack(content: RecordDict) -> Letter:
    try:
        text: Any = content.config_records["header"]["json"]
        arrays: Any = content.array_records.get("payload", {})
        message, records = Message(), RecordDict()
        if "tensors" in arrays:
            message = {section: {} for section in json.loads(arrays["sections"].data)}
            for key, value in safetensors.torch.load(arrays["tensors"].data).items():
                section, name = json.loads(key)
                message[section][name] = value
        if "records" in arrays:
            proto = recorddict_pb2.RecordDict.FromString(arrays["records"].data)
            records = recorddict_from_proto(proto)
        header = dict(json.loads(text))
    except Exception as error:  # the other side chose the bytes
        raise BioveilError(f"its message is malformed ({type(error).__name__})") from error
    if "declined" in header:
        raise BioveilError(f"it declined, because {printable(header['declined'])}")
    return Letter(header, message, records)


def to_bytes(message: Message) -> bytes:
    flat = {
        json.dumps([section, name]): value.contiguous()
        for section, state in message.items()
        for name, value in state.items()
    }
    return safetensors.torch.save(flat)


def terms(spec: RunSpec) -> dict[str, Any]:
    """What all parties must agree on. It refuses a run that cannot be held at real sites."""
    if not (issubclass(spec.model_class, Federation) and spec.trains):
        raise BioveilError("Give -c a palm scale and a federated row, such as palm/fedper.")
    algorithm = spec.model_class.algorithm_of(spec.model_options)
    if algorithm.simulation_only:
        raise BioveilError(
            f"{algorithm.name} cannot run at real sites: {algorithm.simulation_only}."
        )
    agreed = identity.network(spec.config)
    agreed.pop("model.threads", None)
    # Each party may keep these files elsewhere.
    agreed |= {name: bool(agreed.get(name)) for name in ("model.weights", "model.edges")}
    agreed |= {
        "the algorithm's revision": algorithm.revision,
        "seed_everything": spec.seed,
        "trainer.max_epochs": spec.config["trainer"]["max_epochs"],
        "data.image_size": spec.config["data"].get("init_args", {}).get("image_size"),
    }
    return dict(json.loads(json.dumps(agreed)))


def differences(here: Mapping[str, Any], other: Mapping[str, Any], whose: str) -> str:
    return "; ".join(
        f"{name} is {here.get(name, 'unset')} here and {other.get(name, 'unset')} {whose}"
        for name in {**here, **other}
        if here.get(name) != other.get(name)
    )


def claims(letter: Letter) -> tuple[int, Spent]:
    """What a site says of its update: its number of images, and the privacy that they spent."""
    match letter.header:
        case {"size": int(size), "spent": [None | float() | int() as epsilon, int(runs)]}:
            if 0 < size <= _MOST_IMAGES and (epsilon is None or 0 < epsilon < math.inf):
                return size, Spent(epsilon, runs)
    raise BioveilError("its number of images or its ε is malformed")


def check_finite(message: Message) -> None:
    for section, state in message.items():
        if not all(value.double().isfinite().all() for value in state.values()):
            raise BioveilError(f"its {printable(section)} is not finite")


def check_shapes(message: Message, first: Mapping[str, Mapping[str, Any]]) -> None:
    """A section that the server's first message had must have its tensors, and no others."""
    for section, tensors in shapes(message).items():
        if tensors != first.get(section, tensors):
            raise BioveilError(f"its {section} has other tensors than the federation's")


def shapes(message: Message) -> dict[str, dict[str, str]]:
    return {
        section: {name: f"{value.dtype} {list(value.shape)}" for name, value in state.items()}
        for section, state in message.items()
    }


def rates(letter: Letter) -> dict[str, Any]:
    """A site's report: its `flags`, and by name each of its `rates` with the interval."""
    try:
        sent, flags = letter.header["rates"], letter.header["flags"]
        named = {printable(name): [float(rate[n]) for n in range(3)] for name, rate in sent.items()}
        finite = all(math.isfinite(value) for rate in named.values() for value in rate)
        if finite and max(len(named), len(flags)) <= _MOST_RATES:
            return {"rates": named, "flags": list(map(printable, flags))}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        pass
    raise BioveilError("its rates are malformed")


def printable(text: object) -> str:
    """The other side's words, made safe for a terminal."""
    return "".join(char if char.isprintable() else " " for char in str(text)[:_LONGEST_TEXT])
