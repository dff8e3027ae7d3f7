import pytest
import torch
import torch.nn.functional as F
from parties import cosines

from bioveil.audit import sealed
from bioveil.mpc import dealing
from bioveil.mpc.server import QUERIES_A_DAY


def people(count=90, size=32):
    known, faces = torch.randn(210, size), torch.randn(count, size)
    photos = (faces + 0.4 * torch.randn(count, size) for _ in range(2))
    return [F.normalize(rows) for rows in (known, *photos)]


def test_the_real_transcript_links_at_chance_and_the_unmasked_one_links_everyone():
    known, attacked, others = people()
    rates, measures = sealed.audit(known, attacked, others, 0.85)
    assert measures["sealed/chance %"] == pytest.approx(100 / 90)
    assert rates["sealed/linked"].value < 12  # chance gives that once in 10⁸ runs
    assert rates["sealed, unmasked/linked"].value > 95
    assert rates["sealed, unmasked/same photo"].value == 100
    accepted = (cosines(attacked, others).diagonal() >= 0.85).mean()
    assert 0 < accepted < 1
    assert rates["sealed/owner accepted"].value == pytest.approx(100 * accepted)
    assert 31 < measures["sealed/queries to copy a template"] < QUERIES_A_DAY


def test_the_attack_would_notice_a_mask_that_served_twice(monkeypatch):
    draw = dealing.Stream.draw

    def repeating(stream, request, layout):
        drawn = draw(stream, request, layout)
        if request.kind == dealing.Kind.QUERY and layout:
            drawn[0].fill_(123_456_789)
        return drawn

    monkeypatch.setattr(dealing.Stream, "draw", repeating)
    rates, _ = sealed.audit(*people(), 0.85)
    assert rates["sealed/linked"].value > 95


def test_answers_copy_a_template_of_512_numbers_but_not_within_the_default_limit():
    template, noise = F.normalize(torch.randn(2, 512))
    photo, asked = F.normalize(template + noise, dim=0), []
    with sealed.session(template[None], 0.3) as (client, _):

        def accepts(probes):
            asked.append(len(probes))
            return client.decisions(probes) == 0

        for answers, estimate in sealed.bisect(accepts, photo):
            assert answers == sum(asked)
            if estimate @ template >= sealed.COPIED:
                break
    assert QUERIES_A_DAY < answers < 2560
