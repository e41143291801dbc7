"""The wheel holds all of the source, which touches libraries' private parts in known places."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = {"pipeline": "headrace", "actors": "headrace/actors", "storage": "headrace/storage"}
SOURCES = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
PRIVATE = re.compile(
    r"\b(?:gym|gymnasium|ray|tensordict|TensorDict|torch)(?:\(\))?(?:\.\w+)*\._[^_]"
)


def test_the_wheel_holds_every_module_and_nothing_else(tmp_path):
    for name in (*PACKAGES, "perf"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {"/".join([PACKAGES[path.parts[0]], *path.parts[1:]]) for path in SOURCES}
    assert packed == modules | {"headrace/py.typed"}


def test_private_parts_of_libraries_are_touched_only_where_tests_watch_them():
    assert {str(path) for path in SOURCES if PRIVATE.search((ROOT / path).read_text())} == {
        "actors/policy/torch_policy.py",
        "actors/runtime/ray_private.py",
        "pipeline/cli/trained.py",
        "pipeline/learners/updates.py",
        "storage/columns/gather.py",
        "storage/tensordicts.py",
    }
