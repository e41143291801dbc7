"""The manual's GPU programs, which `test_docs.py` runs only where there is a GPU."""

from functools import partial

import pytest

import headrace as hr
from tests.cards import cards as cards
from tests.manual import ROOT, programs_in


@pytest.mark.usefixtures("cards")
@pytest.mark.parametrize("program", programs_in(ROOT / "docs/how-to/gpus.md"), ids=lambda _: "")
def test_the_manuals_programs_run_on_stand_in_cards(program, monkeypatch, capsys):
    monkeypatch.setattr(hr.sync, "Pipeline", partial(hr.sync.Pipeline, runtime=hr.Inline()))
    exec(program, {})
    assert set(capsys.readouterr().out.split()) == {"cuda:0"}
