"""A round trip between two processes: a step's observations go out, and a number comes back."""

import asyncio
import itertools
import multiprocessing
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import ray
from ray.util.queue import Queue

from headrace.actors.transport.queue import LocalReceiver, Sender
from headrace.storage.schema import OBSERVATION, Field
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.timing import per_await, per_call, wait

ENVS, WIDTH = 16, 17


def _messages() -> Callable[[], np.ndarray]:
    """Each differs from the last in its final value, which the other side sends back."""
    return itertools.cycle([np.full((ENVS, WIDTH), n, np.float32) for n in range(7)]).__next__


def _check(message: np.ndarray, reply: float) -> None:
    check(reply == message.item(-1), "a reply answers another message")


def _echo_socket(connection: socket.socket) -> None:
    while message := connection.recv(1 << 16):
        connection.send(message[-4:])


@ray.remote(num_cpus=0)
class HeadraceEcho:
    async def serve(self, address: str) -> None:
        receiver = LocalReceiver(address)
        while True:
            item = await receiver.get()
            receiver.release(item, item.arrays[OBSERVATION].item(-1))


@ray.remote(num_cpus=0)
class RayEcho:
    def serve(self, requests: Queue, replies: Queue) -> None:
        while True:
            replies.put(requests.get().item(-1))


def _socket(stack: ExitStack) -> Measure:
    """Blocking calls, with no event loop on either side."""
    here, there = socket.socketpair(type=socket.SOCK_SEQPACKET)
    echo = multiprocessing.Process(target=_echo_socket, args=(there,), daemon=True)
    echo.start()
    there.close()
    stack.callback(echo.join)
    stack.enter_context(here)
    upcoming = _messages()

    def round_trip() -> None:
        here.send(message := upcoming())
        _check(message, memoryview(here.recv(4)).cast("f")[0])

    return per_call(round_trip)


def _headrace(stack: ExitStack) -> Measure:
    schema, upcoming = {OBSERVATION: Field((WIDTH,), "float32")}, _messages()

    async def open_sender() -> Sender:
        return Sender(depth=1)

    async def close() -> None:
        sender.close()

    async def round_trip() -> None:
        slot = await sender.reserve()
        slot.fit(schema, (ENVS,))[OBSERVATION][...] = message = upcoming()
        sender.commit(slot)
        _check(message, (await sender.returned(slot)).reply)

    sender, echo = wait(open_sender()), HeadraceEcho.remote()
    stack.callback(lambda: wait(close()))
    stack.callback(ray.kill, echo)
    echo.serve.remote(sender.address)
    wait(asyncio.wait_for(round_trip(), 60))
    return per_await(round_trip)


def _ray_queue(stack: ExitStack) -> Measure:
    requests, replies = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))
    echo, upcoming = RayEcho.remote(), _messages()
    for actor in (requests.actor, replies.actor, echo):
        stack.callback(ray.kill, actor)
    echo.serve.remote(requests, replies)

    def round_trip() -> None:
        requests.put(message := upcoming())
        _check(message, replies.get())

    return per_call(round_trip)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "queue-round-trip",
        "Send 16 observations to an actor and get its reply",
        {"socket": _socket, "headrace": _headrace, "ray-queue": _ray_queue},
        [Target("speed", "ray-queue"), Target("cost", "socket")],
    )
