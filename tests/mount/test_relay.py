"""The work-arounds for pyfuse3, with a socket pair playing the kernel."""

import errno
import socket
import stat

import pyfuse3
import trio

from modelcache.fs.relay import Relay
from modelcache.keeper import abi


class Names(pyfuse3.Operations):
    """Answers with listings that are large, and held back until `gate` opens."""

    def __init__(self, relay):
        self.relay, self.gate, self.listed = relay, trio.Event(), []

    async def readdir(self, fh, start_id, token):
        self.listed.append(fh)
        await self.gate.wait()
        self.relay.pass_replies()
        entry = pyfuse3.EntryAttributes()
        entry.st_ino, entry.st_mode = 7, stat.S_IFREG
        while pyfuse3.readdir_reply(token, b"name", entry, 1):
            pass


class Data:
    def __init__(self):
        self.reads = []

    def read(self, request, offset, length):
        self.reads.append((request, offset, length))


class Kernel:
    def __init__(self):
        self.socket, self.device = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.device.setblocking(False)
        self.relay = Relay(self.device.fileno())
        self.names, self.data = Names(self.relay), Data()

    def ask(self, opcode, unique, node, size=4096):
        body = abi.READ_IN.pack(0, 0, size).ljust(40, b"\0")
        self.socket.send(abi.REQUEST.pack(40 + len(body), opcode, unique, node, 0, 0, 0) + body)

    async def answer(self):
        await trio.lowlevel.wait_readable(self.socket)
        message = self.socket.recv(1 << 20)
        return (*abi.REPLY.unpack_from(message)[1:], message[abi.REPLY.size :])

    def run(self, conversation):
        async def main():
            with trio.fail_after(60):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.relay.serve, self.names, self.data, 60)
                    await conversation()
                    self.relay.stop()

        trio.run(main)


async def until(condition):
    while not condition():
        await trio.sleep(0.01)


def test_pyfuse3_serves_without_the_kernels_init_and_gets_the_node_as_its_handle():
    kernel = Kernel()

    async def conversation():
        kernel.names.gate.set()
        kernel.ask(abi.READDIRPLUS, unique=10, node=1234)
        error, unique, body = await kernel.answer()
        assert (error, unique, kernel.names.listed) == (0, 10, [1234])
        assert b"name" in body
        kernel.ask(27, unique=12, node=1234)  # OPENDIR
        assert await kernel.answer() == (-errno.ENOSYS, 12, b"")

    kernel.run(conversation)


def test_more_replies_at_once_than_the_socket_holds_do_not_block_the_loop(monkeypatch):
    kernel, sent = Kernel(), []
    monkeypatch.setattr(abi, "send", lambda _, message: sent.append(len(message[0])))

    async def conversation():
        for number in range(200):
            kernel.ask(abi.READDIRPLUS, unique=2 * number + 2, node=5, size=32768)
            await until(lambda count=number: len(kernel.names.listed) > count)
        kernel.names.gate.set()
        await until(lambda: len(sent) == 200)
        assert min(sent) > 30000

    kernel.run(conversation)


def test_stopping_finishes_what_was_read_and_leaves_the_rest_unread():
    kernel = Kernel()

    async def conversation():
        kernel.ask(abi.READ, unique=2, node=9)
        await until(lambda: kernel.data.reads)
        kernel.relay.stop()
        await trio.sleep(0.05)
        kernel.ask(abi.READ, unique=4, node=9)
        await trio.sleep(0.05)
        kernel.data.reads[0][0].reply([b"late"])
        assert await kernel.answer() == (0, 2, b"late")

    kernel.run(conversation)
    assert abi.REQUEST.unpack_from(kernel.device.recv(100))[2] == 4
