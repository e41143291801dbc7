"""The manual's programs run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import headrace as hr
from headrace import service

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "perf/README.md"])
PROGRAMS = {
    f"{page.relative_to(ROOT)}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_the_manual_runs(name, tmp_path, monkeypatch, request):
    if name.startswith("README"):
        request.getfixturevalue("ray_runtime")
    else:  # Starting Ray's workers for each would take most of a minute.
        monkeypatch.setattr("headrace.buffer.Ray", hr.Inline)
        monkeypatch.setattr("headrace.pipeline.Ray", hr.Inline)
    monkeypatch.chdir(tmp_path)
    open_before = set(service._open)
    (tmp_path / "program.py").write_text(PROGRAMS[name])
    runpy.run_path("program.py", run_name="__main__")
    assert not service._open.keys() - open_before, "The program left something open."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path} has no heading {anchor}"
