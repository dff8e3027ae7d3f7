"""What a site's images have spent of their privacy, across runs.

A run's folder can be lost or replaced, so each run also has an entry in the user's data folder.
"""

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.federated import privacy
from bioveil.federated.client import Settings

LEDGER_FORMAT = 1


class Ledger:
    """The entry of the run that has this `secret`, and the others that share an image with it."""

    def __init__(self, secret: bytes, settings: Settings, data: Any) -> None:
        self._settings, self._data = settings, data
        home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
        self._file = home / "bioveil/spent" / f"{hashlib.sha256(secret).hexdigest()[:16]}.json"

    def charge(self, done: int, upload: bytes = b"") -> None:
        """Record the upload of the round after `done` others, before it is sent."""
        run: dict[str, Any] = {"format": LEDGER_FORMAT, "privacy": self._settings.privacy}
        run |= {"noise": self._noise and list(self._noise), "images": sorted(self._images)}
        entry = files.read_json(self._file, LEDGER_FORMAT) if self._file.exists() else dict(run)
        rounds = entry.pop("rounds", {})
        digest = hashlib.sha256(upload).hexdigest() if upload else ""
        # Two updates with the same noise would cancel it, and an entry holds one kind of round.
        if entry != run or rounds.get(str(done)) not in (None, "", digest):
            raise BioveilError(
                f"This folder has sent another update for round {done + 1}, or has had other "
                "images or options. Restore it and them, or take a new name and another --out."
            )
        files.write_json(self._file, run | {"rounds": rounds | {str(done): digest}})

    def spent(self) -> privacy.Spent:
        """All rounds of this run, and those that other runs have sent."""
        settings, noise = self._settings, self._noise
        if noise is None:
            return privacy.Spent(None, 1)
        paths = sorted(set(self._file.parent.glob("*.json")) - {self._file})
        entries = [files.read_json(path, LEDGER_FORMAT) for path in paths]
        others = [entry for entry in entries if not self._images.isdisjoint(entry["images"])]
        if not others:
            return privacy.Spent(settings.epsilon, 1)
        # What protects a whole site protects each of its images, but not the other way round.
        if any(entry["privacy"] not in ("site", settings.privacy) for entry in others):
            return privacy.Spent(None, 1 + len(others))
        noises = [noise._replace(steps=noise.steps * settings.rounds)]
        for entry in others:
            multiplier, rate, steps = entry["noise"]
            noises.append(privacy.Noise(multiplier, rate, steps * len(entry["rounds"])))
        return privacy.Spent(privacy.epsilon_of(tuple(noises), settings.delta), len(noises))

    @cached_property
    def _noise(self) -> privacy.Noise | None:
        if not self._settings.privacy:
            return None
        return privacy.noise_of_a_round(self._settings, self._data.images("train", 0))

    @cached_property
    def _images(self) -> set[str]:
        return {*self._data.digests("train", 0), *self._data.digests("adaptation", 0)}
