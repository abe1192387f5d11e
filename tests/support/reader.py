"""A reader that checks a mount against a source tree until its standard input closes.

    python reader.py WAY SERVED SOURCE SEED

It prints `ready` at the start and for each line that it is sent, and at the end a JSON line. Any
error or wrong byte ends it with a traceback.
"""

import json
import mmap
import os
import random
import select
import sys
import time

way, served, source, seed = sys.argv[1:]
chance = random.Random(seed)
names = sorted(os.listdir(source))
# Descriptors, mappings and the working directory that last through every restart.
os.chdir(served)
kept = {name: os.open(name, os.O_RDONLY) for name in names[:2]}
mapped = {name: mmap.mmap(fd, 0, prot=mmap.PROT_READ) for name, fd in kept.items()}
truth = {name: os.open(f"{source}/{name}", os.O_RDONLY) for name in names}


def compare(name, read):
    offset = chance.randrange(os.fstat(truth[name]).st_size)
    length = chance.choice([100, 70_000, 3_000_000])
    assert read(offset, length) == os.pread(truth[name], length, offset), (name, offset)


def forget_pages(fd):
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def kept_read():
    name = chance.choice(list(kept))
    forget_pages(kept[name])
    compare(name, lambda offset, length: os.pread(kept[name], length, offset))


def kept_mmap():
    name = chance.choice(list(kept))
    mapped[name].madvise(mmap.MADV_DONTNEED)
    forget_pages(kept[name])
    compare(name, lambda offset, length: mapped[name][offset : offset + length])


def open_read():
    name = chance.choice(names)
    with open(name, "rb") as file:
        forget_pages(file.fileno())
        assert file.read() == os.pread(truth[name], 1 << 30, 0), name


def open_mmap():
    name = chance.choice(names)
    with open(name, "rb") as file:
        forget_pages(file.fileno())
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    compare(name, lambda offset, length: mapping[offset : offset + length])


def stat():
    name = chance.choice(names)
    assert os.stat(f"{served}/{name}").st_size == os.fstat(truth[name]).st_size
    try:
        os.stat(f"missing-{chance.random()}")  # never cached, so it always reaches the worker
    except FileNotFoundError:
        return
    raise AssertionError("a missing name exists")


def listdir():
    assert sorted(os.listdir(".")) == names
    assert os.listdir(os.path.dirname(served))


operation, count, longest = globals()[way], 0, 0
print("ready", flush=True)
while True:
    if select.select([sys.stdin], [], [], 0.005)[0]:
        if not sys.stdin.readline():
            break
        print("ready", flush=True)
    began = time.monotonic()
    operation()
    count, longest = count + 1, max(longest, time.monotonic() - began)
print(json.dumps({"way": way, "operations": count, "longest_seconds": round(longest, 2)}))
