"""What an audit is asked for, and where it is kept."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from bioveil.attacks import Attack
from bioveil.components import instantiate
from bioveil.errors import BioveilError, require_at_least
from bioveil.recognizers.base import source_of
from bioveil.runs import evidence
from bioveil.runs.identity import short_hash
from bioveil.runs.options import Options
from bioveil.runs.run import Run

MOST_VICTIMS = 5000
# Left out of the settings until they are given, so that earlier audits keep their folders.
_ADDED = "attacks", "attacker", "perceptual"
_LEAST_GB, _BUILT_IN_ATTACKS, _COPIES = 6, 4, 4


@dataclass(frozen=True)
class AuditOptions:
    """`bioveil audit --help` explains each."""

    judge: Any = None
    set: str | None = None
    only: str | None = None
    victims: int = 500
    steps: int = 1000
    fmr: float = 0.01
    attacks: tuple[str, ...] = ()
    attacker: Any = None
    perceptual: str | None = None

    @classmethod
    def of(cls, attacks: Any = (), **given: Any) -> Self:
        unknown = given.keys() - {option.name for option in fields(cls)}
        if unknown:
            raise BioveilError(f"An audit has no option {min(unknown)}.")
        named = [attacks] if isinstance(attacks, str | type) else attacks
        given |= {"attacker": source_of(given["attacker"])} if given.get("attacker") else {}
        return cls(**given, attacks=Options.of(*named).configs)

    def __post_init__(self) -> None:
        require_at_least("--", 1, steps=self.steps)
        if not 2 <= self.victims <= MOST_VICTIMS:
            raise BioveilError(f"--victims is from 2 to {MOST_VICTIMS}, got {self.victims}.")
        if self.only not in (None, "upload", "templates"):
            raise BioveilError(f"--only takes upload or templates, got {self.only}.")
        if self.only == "templates" and (self.attacker or self.perceptual):
            raise BioveilError("--attacker and --perceptual are for an audit of uploads.")
        if not 0 < self.fmr < 1:
            raise BioveilError(
                f"--fmr is a fraction between 0 and 1, such as 0.01; got {self.fmr}."
            )

    def own_attacks(self) -> list[Attack]:
        return [instantiate("--attacks", path, Attack) for path in self.attacks]

    def arguments(self) -> Options:
        """The flags that repeat this audit."""
        return Options() | {name: value for name, value in self._values().items() if value}

    def settings(self) -> dict[str, Any]:
        """What the audit's rates depend on, besides the run and the models' weights."""
        settings = {k: v for k, v in self._values().items() if v or k not in _ADDED}
        roles = {"class_path": self.attacks, "judge": self.judge, "attacker": self.attacker}
        code = evidence.own_code(roles)
        return {"Audit": settings | {"code": code} if code else settings}

    def folder(self, run: Run) -> Run:
        return Run(run.path / "audits" / short_hash(self.settings()))

    def memory_gb(self, image_size: int) -> int:
        """What a cluster's job should ask for: the networks, and each attack's float pictures."""
        pictures = self.victims * (_BUILT_IN_ATTACKS + len(self.attacks)) * _COPIES
        return _LEAST_GB + math.ceil(pictures * 3 * image_size**2 * 4 / 1e9)

    def _values(self) -> dict[str, Any]:
        return asdict(self) | {"attacks": ",".join(self.attacks)}
