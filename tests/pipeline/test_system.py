import pytest

from tests.faults import outputs, program

ELSEWHERE = """
import sys

sys.platform = sys.argv[1]
sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop"]))  # Importing these fails.
import headrace as hr
from headrace.cli import main

errors = set()
for name in hr.__all__:
    if not name.endswith("Error"):
        try:
            getattr(hr, name)
            errors.add(f"{name} loaded")
        except hr.HeadraceError as error:
            errors.add(str(error))
print(*errors, sep="\\n")
sys.exit(main(["run"]))
"""


@pytest.mark.parametrize(("platform", "remedy"), [("darwin", "Docker"), ("win32", "WSL")])
def test_on_another_system_every_first_use_gives_one_error_with_the_remedy(platform, remedy):
    with program(ELSEWHERE, platform) as process:
        output, errors = outputs(process)
    [message] = output.splitlines()
    assert "needs Linux" in message
    assert remedy in message
    assert errors == f"Error: {message}\n"
    assert process.returncode == 1
