from pathlib import Path

import pytest

from bioveil.cli import demo


@pytest.mark.slow
def test_a_fault_of_the_palms_process_is_named(monkeypatch, refused):
    monkeypatch.setattr(demo, "_faces", lambda out: None)
    Path("out/edges").mkdir(parents=True)
    Path("out/edges/report.html").write_text("mine")
    assert "is not a bioveil run" in refused("demo", "--out=out")
    assert Path("out/edges/report.html").read_text() == "mine"
