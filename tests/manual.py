"""Running a manual's programs and commands, for today's manual and for the released one."""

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
from headrace.cli import config
from headrace.cli.options import ServeOptions

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *MANUAL, ROOT / "perf/README.md"])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
# `serve`, `status` and `scale` wait for a signal or a peer, so only their flags are read.
MORE_FLAGS = {
    "export": [],
    "run": ["--runtime=inline", "--total-steps=64", "--eval-episodes=1"],
    "eval": [],
}


def name_of(page):
    return str(page.relative_to(ROOT))


def commands_in(script):
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["headrace"]]


def file_of(code):
    """The name under which a block is saved, if it opens with a comment such as `# lab.py`."""
    return (named := re.match(r"# (\w+\.\w+)\n", code)) and named[1]


def blocks_in(text):
    """A page's programs, files and scripts of `headrace` commands, as (language, code)."""
    return [
        (language, code)
        for language, code in BLOCK.findall(text)
        if language == "python" or file_of(code) or (language == "sh" and commands_in(code))
    ]


def programs_in(page):
    return [code for language, code in BLOCK.findall(page.read_text()) if language == "python"]


def _python_of(blocks):
    return "".join(code for language, code in blocks if language == "python")


def as_param(name, blocks):
    marks = [pytest.mark.cuda] if "cuda" in _python_of(blocks) else []
    return pytest.param(name, blocks, id=name, marks=marks)


def run_page(name, blocks, request):
    """Run the blocks in order, in one empty folder. They run inline unless Ray is their point."""
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.chdir(request.getfixturevalue("tmp_path"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    if name == "README.md" or re.search(r"hr\.Ray\(|import ray|connect\(", _python_of(blocks)):
        request.getfixturevalue("ray_runtime")
        services = _note_services(monkeypatch, None)
    else:
        services = _note_services(monkeypatch, hr.Inline())
    with torch.random.fork_rng():
        for language, code in blocks:
            if file := file_of(code):
                Path(file).write_text(code)
                monkeypatch.setitem(sys.modules, Path(file).stem, None)  # Forget it afterwards.
                del sys.modules[Path(file).stem]
            elif language == "python":
                Path("program.py").write_text(code)
                runpy.run_path("program.py", run_name="__main__")
            else:
                for words in commands_in(code):
                    _run_command(*words)
    for service in services:
        with pytest.raises(hr.ClosedError):  # The program left nothing open.
            asyncio.run(service.sample(1, timeout=0))


def _run_command(name, *flags):
    """A command that would wait for a signal or a peer only has its flags read."""
    if name in MORE_FLAGS:
        assert cli.main([name, *flags, *MORE_FLAGS[name]]) == 0, flags
    elif name == "serve":
        ServeOptions(**config.gather(ServeOptions, flags).options)
    else:
        config.parse(name, flags)


def _note_services(monkeypatch, default_runtime):
    """Returns a list that gets every pipeline and buffer that is made from now on."""
    services = []

    def noting(original):
        @functools.wraps(original)
        def construct(self, *args, runtime=None, **options):
            original(self, *args, runtime=runtime or default_runtime, **options)
            services.append(self)

        return construct

    for kind in (hr.Pipeline, hr.ReplayBuffer):
        monkeypatch.setattr(kind, "__init__", noting(kind.__init__))
    return services
