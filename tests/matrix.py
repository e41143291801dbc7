"""The quick start, installed and run in each of the ways that users do: `make test-matrix`.

It needs micromamba and uv, and downloads several gigabytes, so CI leaves it out. Each installation
has a folder of its own, which later runs reuse.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.14"
NOBODY = 65534
VERSIONS = """
import platform
from importlib.metadata import version

names = "torch", "tensordict", "ray", "gymnasium", "numpy", "numba"
print(f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in names), sep=", ")
"""
COMMAND = "-m headrace run --env CartPole-v1 --total-steps 3000"


def call(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


@dataclass(frozen=True)
class Installation:
    """Headrace in an environment of conda-forge's Python."""

    folder: Path
    python: str = OLDEST_PYTHON
    resolution: tuple[object, ...] = ("--constraint", ROOT / "constraints.txt")
    unprivileged: bool = False

    @property
    def interpreter(self):
        return [self.folder / "bin/python"]

    def install(self, wheel):
        if not self.folder.exists():
            conda = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
            call(*conda, "--prefix", self.folder, f"python={self.python}")
        pip = ["uv", "pip", "install", "--quiet", "--python", *self.interpreter]
        call(*pip, "--upgrade", *self.resolution, "--requirement", ROOT / "pyproject.toml")
        call(*pip, "--no-deps", "--reinstall", wheel)


class UvProject(Installation):
    """A project that depends on Headrace, and whose programs are started by `uv run`."""

    @property
    def interpreter(self):
        return ["uv", "run", "--offline", "--frozen", "--project", self.folder, "python"]

    def install(self, wheel):
        shutil.rmtree(self.folder, ignore_errors=True)
        call("uv", "init", "--quiet", "--bare", "--python", sys.executable, self.folder)
        with (self.folder / "pyproject.toml").open("a") as settings:  # Lock for this Python alone.
            only = "python_version == '{}.{}' and sys_platform == 'linux'".format(*sys.version_info)
            settings.write(f'[tool.uv]\nenvironments = ["{only}"]\n')
        add = ["uv", "add", "--quiet", "--python", sys.executable, "--project", self.folder]
        call(*add, *self.resolution, wheel)


def installations(root):
    return {
        "conda": Installation(root / "conda"),
        "uv-run": UvProject(root / "uv-run"),
        "newest": Installation(root / "newest", NEWEST_PYTHON, ()),
        "lowest": Installation(root / "lowest", resolution=("--resolution", "lowest-direct")),
        # The lowest tensordict needs a later PyTorch than the newest does.
        "lowest-torch": Installation(root / "lowest-torch", resolution=("torch==2.11.*",)),
        "not-root": Installation(root / "conda", unprivileged=True),
    }


def build_wheel(root):
    """Built from a copy of the tracked files, so that nothing stale in `build/` gets in."""
    with tempfile.TemporaryDirectory() as copy:
        call("git", "checkout-index", "--all", f"--prefix={copy}/", cwd=ROOT)
        call("uv", "build", "--quiet", "--wheel", "--clear", "--out-dir", root / "wheel", copy)
    return next((root / "wheel").glob("*.whl"))


def run_quick_start(installation):
    """Run the page's programs and the command. Returns the versions that they ran on."""
    page = (ROOT / "docs/start/quick-start.md").read_text()
    programs = [*re.findall(r"```python\n(.*?)```", page, re.S), VERSIONS]
    with tempfile.TemporaryDirectory() as home:
        options = {"cwd": home, "env": {**os.environ, "RAY_ADDRESS": "local"}, "timeout": 600}
        options["env"].pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles nothing as it installs.
        if installation.unprivileged and os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
            options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            options["env"]["HOME"] = home
        arguments = [COMMAND.split()]
        for number, program in enumerate(programs):
            Path(home, f"program_{number}.py").write_text(program)
            arguments.append([f"program_{number}.py"])
        for words in arguments:
            command = [*installation.interpreter, *words]
            done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
            print(textwrap.indent(done.stderr[-2000:], "    "), end="")
    return done.stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(installations(ROOT))}")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "hr-matrix"))
    parser.add_argument("--only", choices=["install", "run"])
    options = parser.parse_args()
    known = installations(options.folder)
    chosen = {name: known[name] for name in options.names or known}
    if options.only != "run":
        wheel = build_wheel(options.folder)
        for installation in chosen.values():
            installation.install(wheel)
    failed = False
    if options.only != "install":
        for name, installation in chosen.items():
            try:
                print(f"{name} passed: {run_quick_start(installation)}", flush=True)
            except subprocess.SubprocessError as error:
                print(f"{name} FAILED: {error}\n{error.stderr}", flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
