"""`python reader.py WAY SERVED SOURCE SEED NAME...`: compares files of a mount with the truth.

It prints `ok`, or the name of the errno that stopped it. Wrong bytes end it with a traceback.
"""

import ctypes
import errno
import mmap
import os
import random
import sys
import threading

STEP = 300_001

way, served, source, seed, *names = sys.argv[1:]
chance = random.Random(seed)


def opened(name):
    """With none of it in the page cache, so that every read is the mount's."""
    fd = os.open(f"{served}/{name}", os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return fd


def compare(name, offset, found, length=STEP):
    with open(f"{source}/{name}", "rb") as truth:
        assert found == os.pread(truth.fileno(), length, offset), f"wrong bytes: {name} {offset}"


def offsets(name):
    return range(0, os.path.getsize(f"{source}/{name}") + 1, STEP)


def read():
    for name in names:
        fd = opened(name)
        for offset in offsets(name):
            # As on any filesystem, a read stops short of a bad page, and the next one fails.
            found = os.pread(fd, STEP, offset)
            compare(name, offset, found + os.pread(fd, STEP - len(found), offset + len(found)))
        os.close(fd)


def peek():
    """A few bytes from the start of each of the first two chunks, which leaves a partial blob."""
    for name in names:
        fd = opened(name)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        for offset in (0, 1 << 20):
            compare(name, offset, os.pread(fd, 100, offset), 100)


def load(share=slice(None)):
    """As a loader does: map every file, then touch them all out of order."""
    mappings = {name: mmap.mmap(opened(name), 0, prot=mmap.PROT_READ) for name in names}
    pieces = [(name, offset) for name in names for offset in offsets(name)]
    pieces = pieces[share]
    chance.shuffle(pieces)
    for name, offset in pieces:
        compare(name, offset, mappings[name][offset : offset + STEP])


def share():
    """One of 16 ranks, whose number is the seed."""
    load(slice(int(seed), None, 16))


def fault():
    """Fifty page faults at once. ctypes lets go of the GIL, where indexing a mapping would not."""
    (name,) = names
    mapping = mmap.mmap(opened(name), 0, mmap.MAP_PRIVATE)
    if int(seed) % 2:  # no readahead: each fault is a request of its own, and waits for it
        mapping.madvise(mmap.MADV_RANDOM)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    pages = chance.sample(range(0, len(mapping) - 4096, 4096), 50)
    copies = {page: ctypes.create_string_buffer(4096) for page in pages}
    threads = [
        threading.Thread(target=ctypes.memmove, args=(copy, address + page, 4096))
        for page, copy in copies.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for page, copy in copies.items():
        compare(name, page, copy.raw, 4096)


try:
    globals()[way]()
    print("ok")
except OSError as error:
    print(errno.errorcode[error.errno])
