"""One attack, on all that a party holds. Each failure of it stands beside a case where it works."""

import secrets as system
import threading
from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning import seed_everything
from parties import cosines, stock_view, threaded

from bioveil.mpc import dealing, protocols, ring, templates
from bioveil.mpc.protocols import MODES, crypten

SEED = 7
GENERATOR = torch.Generator().manual_seed(1)
GALLERY, QUERY = torch.randn(5, 17, generator=GENERATOR), torch.randn(1, 17, generator=GENERATOR)


def unmasked(view, length):
    """Every signed sum of up to three vectors in `view` that is too small to be random."""
    sums_found = []
    for dtype, small in (torch.int64, 2**42), (torch.int32, 2**29):
        pool = [x.reshape(-1, length) for x in view if x.dtype == dtype and x.numel() % length == 0]
        pool = torch.cat([*pool, torch.zeros(1, length, dtype=dtype)])
        pool = torch.cat([pool, -pool]).unique(dim=0)
        chosen = torch.tensor(True)
        for column in pool.T[:3]:
            sums = column[:, None, None] + column[:, None] + column
            chosen = chosen & (sums.double().abs() < small)
        sums = pool[chosen.nonzero()].sum(1, dtype=dtype).double()
        sums_found.append(sums[(sums.abs().amax(1) < small) & sums.any(1)])
    return torch.cat(sums_found)


def recovers(view, secrets):
    sums_found = unmasked(view, secrets.shape[1])
    return bool(len(sums_found) and (cosines(sums_found, secrets) > 1 - 1e-7).any())


@pytest.fixture
def session(monkeypatch):
    """Runs a seeded session. Returns each party's messages, draws and shares, and its links."""
    monkeypatch.setenv("PL_GLOBAL_SEED", "")  # so that it is restored
    held = defaultdict(list)

    def recorded(function):
        def call(*arguments):
            result = function(*arguments)
            role = threading.current_thread().name.partition("_")[0].replace("MainThread", "client")
            parts = result if isinstance(result, list) else [getattr(result, "share", result)]
            held[role] += [part.clone() for part in parts]
            return result

        return call

    for module, name in (
        (dealing, "drawn"),
        (templates, "drawn"),
        (ring, "products"),
        (ring, "combine"),
    ):
        monkeypatch.setattr(module, name, recorded(getattr(module, name)))
    for step in "_masking_anew", "_dots":
        monkeypatch.setattr(protocols.Matcher, step, recorded(getattr(protocols.Matcher, step)))

    def run(mode, *batches, gallery=GALLERY):
        seed_everything(SEED, verbose=False)
        held.clear()
        with threaded(gallery, mode, 0.2 if mode == "decision" else None) as client:
            for batch in batches:
                (client.decisions if mode == "decision" else client.scores)(batch)
        for (role, _), link in client.links.items():
            held[role] += link.given + link.received
        return dict(held), client.links

    return run


def replayed(session, mode):
    """What the seed gives away: the dealer's every draw, when the attacker runs all three."""
    return session(mode, torch.ones_like(QUERY), gallery=torch.ones_like(GALLERY))[0]["dealer"]


@pytest.mark.slow
def test_stock_cryptens_first_party_recovers_the_query():
    assert recovers(stock_view(GALLERY, QUERY[0], SEED), QUERY)


@pytest.mark.parametrize("mode", MODES)
def test_no_party_recovers_anothers_secret_from_its_view_and_the_seed(session, mode):
    (views, _), replay = session(mode, QUERY), replayed(session, mode)
    assert not recovers(views["server"] + replay, QUERY)
    assert not recovers(views["client"] + replay, GALLERY)
    assert not recovers(views["dealer"] + replay, torch.cat([QUERY, GALLERY]))
    # With the dealer's help it works, so the attack does fit these messages.
    assert recovers(views["server"] + views["dealer"], QUERY)
    assert recovers(views["client"] + views["dealer"], GALLERY)


def test_the_attack_would_notice_a_dealer_that_used_the_seed(session, monkeypatch):
    monkeypatch.setattr(dealing, "_secret", lambda words: torch.randint(1 << 62, (words,)))
    monkeypatch.setattr(system, "token_bytes", bytes)
    (views, _), replay = session("fixed-gallery", QUERY), replayed(session, "fixed-gallery")
    assert recovers(views["server"] + replay, QUERY)
    # The gallery's masks depend on its content too, so the seed still does not give those.
    assert not recovers(views["client"] + replay, GALLERY)


@pytest.mark.parametrize("mode", MODES)
def test_scores_reach_the_client_alone_and_in_a_decision_no_one(session, mode):
    # Equal norms, for the mode `paper`, and so many rows that no random sum resembles the scores.
    gallery = torch.nn.functional.normalize(torch.randn(23, 17)) * 0.75
    views, links = session(mode, QUERY, gallery=gallery)
    scores = cosines(QUERY, gallery)
    views = {role: [x for x in view if x.numel() == 23] for role, view in views.items()}
    assert recovers(views["client"], scores) == (mode != "decision")
    assert not recovers(views["server"], scores)
    assert recovers(views["client"] + views["server"], scores)
    if mode == "decision":
        *_, answer, _tally = links["client", "server"].received
        assert answer.nbytes == protocols.ROW_BYTES + 8  # and an empty name


def test_every_bit_that_a_decision_sends_or_opens_is_fair_though_the_query_stays(session):
    """And of two queries in a row, no frame is masked like another."""
    _, links = session("decision", *[QUERY.expand(1000, -1)] * 2, gallery=torch.randn(70, 17))
    link = links["server", "client"]
    sent, received = ([x for x in side if len(x) == 1000] for side in (link.given, link.received))
    # The client's first and last frames get no reply, and the server's last is the label's share.
    half = len(sent) // 2
    pairs = zip(sent[: half - 1], received[1:half], strict=True)
    opened = [a ^ b if a.dtype == torch.uint8 else a + b for a, b in pairs]
    assert len(opened) == 12
    # A share of a row's number has no more bits than that number.
    labels = sent.pop(half - 1), sent.pop()
    sent += [label[:, protocols.ROW_BYTES :] for label in labels]
    for frame in *sent, *received, *opened:
        bits = np.unpackbits(frame.flatten(1).contiguous().numpy().view(np.uint8), 1)
        assert abs(bits.mean(0) - 0.5).max() < 0.11  # seven standard deviations
    starts = {x.numpy().tobytes()[:16] for x in sent + received}
    assert len(starts) == len(sent + received)


def test_exact_scores_give_the_gallery_away():
    with threaded(GALLERY) as client:
        stolen = client.scores(torch.eye(17)).T
    assert cosines(stolen, GALLERY).diagonal() == pytest.approx(1)


@pytest.mark.parametrize("mode", MODES)
def test_no_mask_serves_twice_in_a_batch_a_session_or_a_rerun(session, mode):
    words = []
    for _ in range(2):
        _, links = session(mode, QUERY.expand(3, -1), QUERY, QUERY)
        masked = [part for part in links["server", "client"].received if part.shape[1:] == (17,)]
        masked += [part.T for part in links["server", "client"].received if part.shape[:1] == (17,)]
        assert sum(map(len, masked)) >= 5
        words += [part[:, :16].reshape(-1, 2) for part in masked]
    assert len(torch.cat(words).unique(dim=0)) == len(torch.cat(words))


def test_what_is_prepared_serves_one_batch_or_none():
    with threaded(GALLERY, "decision", 0.9) as client:
        for prepared, asked in (1, 1), (None, 1), (2, 1), (2, 2), (1, 2):
            if prepared:
                client.prepare(prepared)
            before = client.online.dealer_bytes
            assert client.decisions(GALLERY[3].expand(asked, -1)).tolist() == [3] * asked
            assert (client.online.dealer_bytes - before < 100) == (prepared == asked)
        client.prepare()
        np.save(client.folder / "later.npy", QUERY)
        assert client.decisions(QUERY).tolist() == [5]
    masked = torch.cat(
        [x for x in client.links["server", "client"].received if x.shape[1:] == (17,)]
    )
    assert len(masked.unique(dim=0)) == len(masked) == 8


def test_every_draw_is_new_and_its_bits_are_fair():
    stream, request = dealing.Stream(torch.arange(4)), dealing.Request(dealing.Kind.AND, 30_001)
    layout = [(torch.int64, (30_001,))]
    words = torch.cat(stream.draw(request, layout) + stream.draw(request, 2 * layout))
    assert len(words.unique()) == len(words)
    assert np.unpackbits(words.numpy().view(np.uint8)).reshape(-1, 64).mean(0) == pytest.approx(
        0.5, abs=0.01
    )
    (other,) = dealing.Stream(torch.arange(4)).draw(request._replace(queries=2), layout)
    assert not torch.isin(other, words).any()


def test_the_dealer_hears_only_shapes_and_traffic_hides_the_decision(session):
    (_, hit), (_, miss) = (session("decision", query) for query in (GALLERY[:1], -GALLERY[:1]))
    assert not hit["dealer", "client"].received
    # The first five frames end with the keys and the sizes of the gallery's blocks.
    heard = [links["dealer", "server"].received[5:] for links in (hit, miss)]
    requests = [[x.tolist() for x in frames if x[0] != dealing.Kind.WAIT] for frames in heard]
    assert requests[0] == requests[1]
    asked = []
    for links in hit, miss:
        frames = links["server", "client"].given
        unchanged = max(n for n, x in enumerate(frames) if x.tolist() == [0])  # the batch begins
        asked.append([x.shape for x in frames[unchanged:]])
    assert asked[0] == asked[1]
    assert len(asked[0]) > 5


def test_cryptens_own_generators_do_not_exist(session):
    session("decision", QUERY)
    assert not any(crypten.generators.values())
    assert not torch.distributed.is_initialized()
