"""The manual's programs run, and its links lead somewhere."""

import asyncio
import functools
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import headrace as hr
from headrace import cli

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *MANUAL, ROOT / "perf/README.md"])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
BRIEF_RUN = ["--runtime=inline", "--total-steps=64", "--eval-episodes=1"]


def name_of(page):
    return str(page.relative_to(ROOT))


def programs_in(page):
    return [code for language, code in BLOCK.findall(page.read_text()) if language == "python"]


def commands_in(script):
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["headrace"]]


def pages_to_run():
    for page in PAGES:
        programs = "".join(programs_in(page))
        if programs or re.search("^headrace ", page.read_text(), re.M):
            marks = [pytest.mark.cuda] if "cuda" in programs else []
            yield pytest.param(page, id=name_of(page), marks=marks)


@pytest.fixture
def made(page, request, monkeypatch):
    """The pipelines and buffers that the page makes. They run inline unless Ray is its point."""
    on_ray = page == ROOT / "README.md" or re.search(
        r"hr\.Ray\(|import ray|connect\(", "".join(programs_in(page))
    )
    if on_ray:
        request.getfixturevalue("ray_runtime")
    services, default = [], None if on_ray else hr.Inline()

    def noting(original):
        @functools.wraps(original)
        def construct(self, *args, runtime=None, **options):
            original(self, *args, runtime=runtime or default, **options)
            services.append(self)

        return construct

    for kind in (hr.Pipeline, hr.ReplayBuffer):
        monkeypatch.setattr(kind, "__init__", noting(kind.__init__))
    return services


@pytest.mark.parametrize("page", list(pages_to_run()))
def test_a_pages_programs_and_commands_run(page, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with torch.random.fork_rng():
        for language, code in BLOCK.findall(page.read_text()):
            if file := re.match(r"# (\w+\.\w+)\n", code):
                Path(file[1]).write_text(code)
                monkeypatch.setitem(sys.modules, Path(file[1]).stem, None)  # Forget it afterwards.
                del sys.modules[Path(file[1]).stem]
            elif language == "python":
                Path("program.py").write_text(code)
                runpy.run_path("program.py", run_name="__main__")
            elif language == "sh":
                for words in commands_in(code):
                    # The other commands wait for a signal or a peer, so only their flags are read.
                    assert cli.main(words + (BRIEF_RUN if words[0] == "run" else ["--help"])) == 0
    for service in made:
        with pytest.raises(hr.ClosedError):  # The program left nothing open.
            asyncio.run(service.sample(1, timeout=0))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_program_escapes_the_tests_under_another_label(page):
    assert not {"py", "python3", "pycon", "bash"} & dict(BLOCK.findall(page.read_text())).keys()


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/how-to/*.md")), ids=name_of)
def test_a_how_to_shows_a_program_before_its_rules(page):
    assert BLOCK.search(re.split(r"^## |^\| |^- ", page.read_text(), flags=re.M)[0])


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    links = index.read_text()
    pages = [page.relative_to(index.parent) for page in MANUAL if page != index]
    assert not [page for page in pages if f"]({page})" not in links]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path} has no heading {anchor}"
