"""What a face costs its client: the bytes that it sends, and its time on one CPU thread."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.drawing import draw_face

BYTES, MILLISECONDS = "upload bytes", "client ms"
WARM_UP, TIMED = 2, 21  # calls


@torch.no_grad()
def measure(model: Any, people: int = 0) -> dict[str, float]:
    """Of a trained recogniser's upload, or of its sealed search in a gallery of `people`."""
    face = torch.from_numpy(square_pixels(draw_face(0, 0), model.size))[None]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):  # noise draws from the caller's generator
            return _of_search(model, face, people) if people else _of_upload(model, face)
    finally:
        torch.set_num_threads(threads)


def _of_upload(model: Any, face: torch.Tensor) -> dict[str, float]:
    protection = model.network.client_side()

    def upload() -> Any:
        # Not its `upload`, which repeats a random protection in order to seed it.
        return protection.send(protection.encode(face), None)

    return {BYTES: upload().nbytes, MILLISECONDS: _median(upload)}


def _of_search(model: Any, face: torch.Tensor, people: int) -> dict[str, float]:
    from bioveil.audit.sealed import session  # CrypTen is slow to import

    query = model.embed(face)
    with session(F.normalize(torch.randn(people, query.shape[1])), 0.5) as (client, link):
        setup, before = link.bytes, link.sent
        client.decisions(query)
        sent = link.sent - before
        traffic = {BYTES: sent, "received": link.bytes - setup - sent, "setup": setup}
        # The other parties are threads of this process, so the clock is this thread's alone.
        searching = _median(partial(client.decisions, query), time.thread_time)
    return traffic | {MILLISECONDS: searching + _median(partial(model.embed, face))}


def _median(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    milliseconds = []
    for _ in range(WARM_UP + TIMED):
        start = clock()
        work()
        milliseconds.append(1000 * (clock() - start))
    return statistics.median(milliseconds[WARM_UP:])
