"""Two attacks on the real parties of the mode `decision`.

The server tries to read a query from its transcript, and a client tries to copy a template from
the answers.

B victims, Q queries, T words of a transcript, D embedding length.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.metrics import Estimate, leakage
from bioveil.metrics.protocols import evenly
from bioveil.mpc import Client
from bioveil.mpc.dealing import Dealer
from bioveil.mpc.link import Link
from bioveil.mpc.network import connected_pair
from bioveil.mpc.server import Server
from bioveil.mpc.templates import Enrolled, Source

SEALED, CONTROL = "sealed", "sealed, unmasked"
MOST_VICTIMS, _KNOWN = 500, 1500
COPIED = 0.98  # the cosine with a template from which an estimate counts as its copy
_BATCH, _TIMEOUT = 100, 300
_WORDS_A_DIMENSION, _RIDGE = 2, 0.1  # of the regression from transcripts
_COPIES, _PILOTS, _STEPS = 5, 16, 9  # of the bisection


def audit(
    known: Tensor, attacked: Tensor, others: Tensor, threshold: float
) -> tuple[dict[str, Estimate], dict[str, float]]:
    """Rates and measures, named `ROW/…`, for the rows SEALED and CONTROL.

    The server enrols `others` and is asked about `attacked`, two photos of each victim, (B, D).
    It trains on the `known` queries, which are of other people. All have unit length, and
    `threshold` is the system's. `linked` is the share of victims whom the attack puts first.
    """
    chosen = evenly(len(attacked), MOST_VICTIMS)
    known = known[evenly(len(known), _KNOWN)]
    known, attacked, others = (x.cpu().float() for x in (known, attacked[chosen], others[chosen]))
    count, rates, measures = len(attacked), dict[str, Estimate](), dict[str, float]()
    real, unmasked, rows = transcripts(others, torch.cat([attacked, known]), threshold)
    accepted = rows[:count] == torch.arange(count)
    for row, seen in (SEALED, real), (CONTROL, unmasked):
        guesses = from_transcripts(seen[count:], known, seen[:count])
        same, scores = leakage.match_scores(guesses[:, None], attacked, others)
        row_rates = leakage.match_rates(same, scores, threshold)
        row_rates["linked"] = leakage.share(scores.argmax(1) == torch.arange(count))
        row_rates["owner accepted"] = leakage.share(accepted)
        rates |= {f"{row}/{name}": rate for name, rate in row_rates.items()}
        measures[f"{row}/victims"] = count
        measures[f"{row}/chance %"] = 100 / count
        measures[f"{row}/median cosine"] = float(same.median())
    victims = zip(attacked[accepted][:_COPIES], others[accepted][:_COPIES], strict=True)
    needed = [_queries_to_copy(photo, template, threshold) for photo, template in victims]
    if needed and statistics.median(needed) < math.inf:
        measures[f"{SEALED}/queries to copy a template"] = statistics.median(needed)
    return rates, measures


def _queries_to_copy(photo: Tensor, template: Tensor, threshold: float) -> float:
    with session(template[None], threshold) as (client, _):
        for answers, estimate in bisect(lambda probes: client.decisions(probes) == 0, photo):
            if estimate @ template >= COPIED:
                return answers
    return math.inf


def bisect(accepts: Callable[[Tensor], Tensor], start: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Ever better estimates (D,) of the template that accepts `start`, and the answers used so far.

    It turns `start` towards each of D − 1 directions, and bisects for the angle at which the answer
    changes. There the score equals the threshold, which it need not know.
    """
    random = torch.randn(len(start), len(start) - 1, generator=torch.Generator().manual_seed(0))
    directions = torch.linalg.qr(torch.cat([start[:, None], random], 1)).Q.T[1:]

    def halved(angles: Tensor, reach: float) -> Tensor:
        """Each boundary lies within `reach` of its angle, and afterwards within half of that."""
        probes = angles.cos()[:, None] * start + angles.sin()[:, None] * directions[: len(angles)]
        return angles + torch.where(accepts(probes), reach, -reach) / 2

    # The angles are much alike, so a few of them show where to look for the rest.
    pilots = torch.full((min(_PILOTS, len(directions)),), math.pi / 2)
    for step in range(1, _STEPS + 1):
        pilots = halved(pilots, math.pi / 2**step)
    centre = float(pilots.mean())
    reach = min(2.5 * float(pilots.std()) + math.pi / 2**_STEPS, centre)
    angles = torch.full((len(directions),), centre)
    for step in range(_STEPS):
        angles = halved(angles, reach / 2**step)
        # cos θ + slope · sin θ = threshold / score of `start`, and the slopes average zero.
        ratio = (1 / angles.tan()).sum() / (1 / angles.sin()).sum()
        slopes = (ratio - angles.cos()) / angles.sin()
        answers = _STEPS * len(pilots) + (step + 1) * len(directions)
        yield answers, F.normalize(start + slopes @ directions, dim=0)


def from_transcripts(transcripts: Tensor, embeddings: Tensor, victims: Tensor) -> Tensor:
    """Guess the embeddings (B, D) of `victims` (B, T), from the attacker's own queries.

    It is told nothing of the protocol. It keeps the words that vary most with the embeddings,
    wherever they lie, and regresses the embeddings on those.
    """
    words = transcripts.float()
    spread, mean = torch.std_mean(words, 0)
    words = (words - mean).div_(spread + 1e-9)
    centre = embeddings.mean(0)
    targets = embeddings - centre
    count = min(_WORDS_A_DIMENSION * embeddings.shape[1], words.shape[1])
    kept = (words.T @ targets).norm(dim=1).topk(count).indices
    words, mean, spread = words[:, kept], mean[kept], spread[kept] + 1e-9
    normal = words.T @ words + _RIDGE * len(words) * torch.eye(count)
    weights: Tensor = torch.linalg.solve(normal, words.T @ targets)
    return centre + (victims[:, kept] - mean) / spread @ weights


def transcripts(
    gallery: Tensor, queries: Tensor, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the real parties, as threads. -> the server's view (Q, T), the control, the decisions.

    The control is the same view with the client's mask taken off its query afterwards, so the
    parties themselves have no way to run unmasked.
    """
    real, unmasked, rows, heard = [], [], [], list[Tensor]()
    # Equal batches, so that each word has the same place in every transcript.
    padded = queries[torch.arange(-(-len(queries) // _BATCH) * _BATCH) % len(queries)]
    with session(gallery, threshold, heard) as (client, _):
        for batch in padded.split(_BATCH):
            heard.clear()
            client.prepare(_BATCH)
            mask, early = client._matcher.prepared[0][0], sum(part.shape[1] for part in heard)
            rows.append(client.decisions(batch))
            real.append(torch.cat(heard, 1))
            unmasked.append(real[-1].clone())
            unmasked[-1][:, early : early + mask.shape[1]] += mask
    count = len(queries)
    return torch.cat(real)[:count], torch.cat(unmasked)[:count], torch.cat(rows)[:count]


@contextmanager
def session(
    gallery: Tensor, threshold: float, heard: list[Tensor] | None = None
) -> Iterator[tuple[Client, Link]]:
    """A client and its link to the server, whose view goes to `heard`."""
    links = {}
    for a, b in ("client", "server"), ("client", "dealer"), ("server", "dealer"):
        for (me, peer), end in zip(((a, b), (b, a)), connected_pair(), strict=True):
            links[me, peer] = _Recorded(end, peer, _TIMEOUT)
            links[me, peer].heard = heard if me == "server" else None
    server, dealer = Server(Source(lambda: Enrolled(gallery)), "decision", threshold), Dealer()
    dealer.meet(links["dealer", "client"])
    with ThreadPoolExecutor(2) as pool:
        pool.submit(dealer.meet, links["dealer", "server"])
        pool.submit(server.serve, links["server", "client"], links["server", "dealer"])
        with Client(links["client", "server"], links["client", "dealer"]) as client:
            yield client, links["client", "server"]


class _Recorded(Link):
    """Keeps each query's part of what it receives, and of what an exchange opens."""

    heard: list[Tensor] | None = None

    def _transfer(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        super()._transfer(outgoing, incoming)
        if self.heard is not None:
            pairs = zip(outgoing, incoming, strict=False)
            opened = [a ^ b if a.dtype == torch.uint8 else a + b for a, b in pairs]
            # The one-dimensional frames are sizes and times, the same for a whole batch.
            self.heard += [x.flatten(1).int().clone() for x in (*incoming, *opened) if x.ndim > 1]
