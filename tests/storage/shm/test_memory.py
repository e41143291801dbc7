"""Shared memory, and who may open it."""

import os
import stat

import pytest

from headrace.storage.shm.memory import Segment
from tests.faults import outputs, program


def test_a_segment_is_the_users_own_and_ends_with_its_owner():
    segment = Segment.create(100)
    handle, other = segment.handle, Segment.open(segment.handle)
    segment.bytes[3] = 7
    assert stat.S_IMODE(os.stat(handle.path).st_mode) == 0o600
    del segment
    assert other.bytes[3] == 7
    with pytest.raises(ConnectionError):
        Segment.open(handle)


def test_a_segment_needs_no_memfd_create_in_python_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    segment = Segment.create(100)
    assert not os.get_inheritable(segment.handle.descriptor)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_an_owner_that_linux_hides_is_not_taken_for_dead():
    source = """
        import os, signal
        from headrace.storage.errors import OptionError
        from headrace.storage.shm.memory import Segment

        os.setuid(65534)
        segment = Segment.create(100)
        if (owner := os.fork()) == 0:
            signal.pause()
        handle = type(segment.handle)(**vars(segment.handle) | {"pid": owner})
        try:
            Segment.open(handle)
        except OptionError as error:
            print(error)
        finally:
            os.kill(owner, signal.SIGKILL)
        os.waitid(os.P_PID, owner, os.WEXITED | os.WNOWAIT)
        try:
            Segment.open(handle)
        except ConnectionError as error:
            print(error)
    """
    with program(source) as process:
        output, errors = outputs(process)
    denied, ended = output.splitlines()
    assert "changed its user" in denied, errors
    assert "has ended" in ended
