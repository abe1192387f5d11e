"""Stands between the kernel and pyfuse3, and holds every work-around for it.

pyfuse3 cannot join a connection that is already up, cannot ask for passthrough, copies replies
with the GIL held, and blocks for good on a request that a killed reader withdrew. So it never
sees the device. It is mounted on one end of a socket pair, where it is given a made-up INIT and
then the requests about names. Opens and reads go to a `DataPath`, whose threads answer the kernel
themselves.
"""

import errno
import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import pyfuse3
import trio

from modelcache.keeper import abi

_NAMESPACE = (abi.LOOKUP, abi.GETATTR, abi.READLINK, abi.STATFS, abi.READDIRPLUS)
_MAX_REPLY = 256 << 10
# Each lookup that waits for a source is a task, and none may crowd out the rest.
_MAX_TASKS = 10_000


class Request:
    __slots__ = ("_relay", "node", "pid", "unique")

    def __init__(self, relay: "Relay", unique: int, node: int, pid: int) -> None:
        self._relay = relay
        self.unique = unique
        self.node = node
        self.pid = pid

    def reply(self, parts: Sequence[bytes | memoryview] = (), error: int = 0) -> bool:
        """From any thread. False if the request was already answered or given up."""
        try:
            return abi.reply(self._relay.device, self.unique, parts, error)
        finally:
            self._relay.unanswered.pop(self.unique, None)


class DataPath(Protocol):
    """Called by the one thread that receives, so each method only hands its request on."""

    def open(self, request: Request) -> None: ...
    def read(self, request: Request, offset: int, length: int) -> None: ...
    def release(self, request: Request, handle: int) -> None: ...


class Relay:
    def __init__(self, device: int) -> None:
        self.device = device
        self.unanswered: dict[int, Request] = {}
        self._interrupted: set[int] = set()
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._reply = memoryview(bytearray(_MAX_REPLY))
        self._stopping = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)

    async def serve(self, operations: pyfuse3.Operations, data: DataPath, grace: float) -> None:
        """Serve until unmounted, or until `stop` and then up to `grace` seconds of finishing."""
        pyfuse3.init(operations, f"/dev/fd/{self._theirs.fileno()}", set())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pyfuse3.main, 4, _MAX_TASKS)
            self._ours.send(abi.init_request())
            await trio.lowlevel.wait_readable(self._ours)
            self._ours.recv_into(self._reply)
            nursery.start_soon(self._pass_replies_for_ever)
            nursery.start_soon(self._release_killed_readers)
            await trio.to_thread.run_sync(
                self._receive, data, thread_name="receive", abandon_on_cancel=True
            )
            with trio.move_on_after(grace):
                while self.unanswered and abi.is_connected(self.device):
                    await trio.sleep(0.005)
            nursery.cancel_scope.cancel()

    def stop(self) -> None:
        """Take no more requests. They wait in the kernel for the next worker."""
        self._stopping = True
        os.eventfd_write(self._bell, 1)

    def _receive(self, data: DataPath) -> None:
        """On a thread of its own, since a turn of the event loop costs more than a read does."""
        readable = select.poll()
        readable.register(self.device, select.POLLIN)
        readable.register(self._bell, select.POLLIN)
        while not self._stopping:
            try:
                message = os.read(self.device, abi.REQUEST_BUFFER)
            except (BlockingIOError, FileNotFoundError):
                readable.poll()
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                raise
            else:
                if for_pyfuse3 := self._dispatch(message, data):
                    self._ours.send(for_pyfuse3)

    def _dispatch(self, message: bytes, data: DataPath) -> bytes | None:
        _, opcode, unique, node, _, _, pid = abi.REQUEST.unpack_from(message)
        body = abi.REQUEST.size
        if opcode == abi.INTERRUPT:
            self._interrupted.add(abi.U64.unpack_from(message, body)[0])
        if opcode in abi.UNANSWERED:  # nodes are on disk, so nothing has to be forgotten
            return None
        request = self.unanswered[unique] = Request(self, unique, node, pid)
        if opcode == abi.READ:
            data.read(request, *abi.READ_IN.unpack_from(message, body)[1:])
        elif opcode == abi.OPEN:
            data.open(request)
        elif opcode == abi.RELEASE:
            data.release(request, *abi.U64.unpack_from(message, body))
        elif opcode == abi.READDIRPLUS:
            # pyfuse3 passes only the handle, and directories have none: put the node there.
            return message[:body] + abi.U64.pack(node) + message[body + abi.U64.size :]
        elif opcode in _NAMESPACE:
            return message
        else:
            # For OPENDIR this also tells the kernel to cache listings and never ask again.
            request.reply(error=errno.ENOSYS)
        return None

    def pass_replies(self) -> None:
        """Call before pyfuse3 writes a reply: on a full socket it would block the whole loop."""
        with suppress(BlockingIOError):
            while length := self._ours.recv_into(self._reply, 0, socket.MSG_DONTWAIT):
                abi.send(self.device, [self._reply[:length]])
                self.unanswered.pop(abi.REPLY.unpack_from(self._reply)[2], None)

    async def _pass_replies_for_ever(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._ours)
            self.pass_replies()

    async def _release_killed_readers(self) -> None:
        """A killed process cannot exit before its request is answered.

        The kernel reports any signal as an interrupt, and failing a page fault for a harmless one
        would be SIGBUS. So a request is given up only once its process is seen to be dying.
        """
        while True:
            await trio.sleep(0.2)
            for unique in list(self._interrupted):
                if (request := self.unanswered.get(unique)) is None:
                    self._interrupted.remove(unique)
                elif _is_being_killed(request.pid):
                    request.reply(error=errno.EINTR)


def _is_being_killed(pid: int) -> bool:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
        masks = (int(line.split()[1], 16) for line in lines if line.startswith(b"SigPnd"))
        return any(mask >> (signal.SIGKILL - 1) & 1 for mask in masks)
    return False
