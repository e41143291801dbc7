"""A Ray runtime on which calls fail on their way, from the program and from every actor."""

import collections
import functools
import os
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import headrace as hr


def losing(what, log):
    """A patch that loses the 1st, 2nd, 4th... request or reply of each method of each actor.

    A call fails once at most. Each loss adds a line to the file `log`.
    """
    from ray.actor import ActorMethod
    from ray.exceptions import ActorUnavailableError, ObjectLostError

    remote, counts, repeats = ActorMethod.remote, collections.Counter(), set()

    def lossy(method, *args):
        name = getattr(args[0], "method", None) if args else None
        kind = method._actor._actor_id, name or method._method_name
        if kind in repeats:
            repeats.discard(kind)
            return remote(method, *args)
        counts[kind] += 1
        if counts[kind].bit_count() != 1:
            return remote(method, *args)
        reply = Future()

        def lose(_=None):
            repeats.add(kind)
            with open(log, "a") as file:
                print(os.getpid(), kind[1], file=file)
            lost_object = what == "reply" and counts[kind].bit_length() % 2 == 0
            error = ObjectLostError("0", None, "") if lost_object else None
            reply.set_exception(error or ActorUnavailableError("injected", None))

        if what == "request":
            lose()
        else:
            remote(method, *args).future().add_done_callback(lose)
        return SimpleNamespace(future=lambda: reply)

    return mock.patch.object(ActorMethod, "remote", lossy)


def _build(what, log, factory):
    losing(what, log).start()
    return factory()


def losing_in_actors(what, log):
    """A patch that gives each new actor's process the patch of `losing`."""
    spawn = hr.Ray.spawn

    def lossy(runtime, role, factory, **options):
        return spawn(runtime, role, functools.partial(_build, what, log, factory), **options)

    return mock.patch.object(hr.Ray, "spawn", lossy)
