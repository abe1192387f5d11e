"""What the benchmark reads: made on first use, and kept in the work directory.

Under `files/`, which nginx serves, bucket `plain` has each dataset as ordinary files for the peers,
and every other bucket is a modelcache store. MinIO has what must be listed: the plain files, and a
store's refs and manifests.
"""

import hashlib
import json
import os
import random
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blake3 import blake3

from modelcache.snapshot import layout
from support import MIB, cli, find_tool, noise

GIB = 1 << 30
PLAIN = "plain"
STORE = "store"


@dataclass
class Dataset:
    name: str
    directory: Path
    digests: dict[str, str]
    bucket: str = STORE

    @property
    def ref(self):
        return f"bench/{self.name}"

    @property
    def paths(self):
        return [self.directory / name for name in self.digests]

    def part(self, names):
        return replace(self, digests={name: self.digests[name] for name in names})

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.paths)


def digest_of(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()


class Datasets:
    def __init__(self, work, minio, scale):
        self.files = work / "files"
        self.etags = work / "etags"
        self._records = work / "records"
        self._minio = minio
        self._scale = scale
        for directory in (self.files, self.etags, self._records):
            directory.mkdir(exist_ok=True)

    def scaled(self, amount):
        return max(int(amount * self._scale), 1)

    def blob(self, size=2 * GIB):
        size = self.scaled(size)
        return self._generated(f"blob-{size}", {"model.safetensors": size})

    def shards(self, count=150, size=16 * MIB):
        size = self.scaled(size)
        names = (f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1))
        return self._generated(f"shards-{count}x{size}", dict.fromkeys(names, size))

    def large_shards(self):
        return self.shards(8, 256 * MIB)

    def small_files(self, count=2000):
        count = self.scaled(count)
        names = (f"{n // 500:02}/{n:05}.json" for n in range(count))
        return self._generated(f"small-{count}", dict.fromkeys(names, 4096))

    def odd_sizes(self):
        """Unrelated names, with sizes on both sides of a page and a chunk, and far from either."""
        generator = random.Random(1)
        sizes = [1, 4095, 4097, MIB - 1, MIB + 1]
        sizes += [self.scaled(2 ** generator.uniform(17, 28.5)) | 1 for _ in range(35)]
        files = {f"{generator.getrandbits(32):08x}.bin": size for size in sizes}
        return self._generated(f"odd-{sum(sizes)}", files)

    def gpt2(self):
        from huggingface_hub import snapshot_download

        def download(directory):
            wanted = ["*.json", "*.txt", "model.safetensors"]
            snapshot_download(
                "openai-community/gpt2",
                local_dir=directory,
                allow_patterns=wanted,
                ignore_patterns="onnx/*",
            )
            shutil.rmtree(directory / ".cache")

        return self._dataset("gpt2", download)

    def many_refs(self, count):
        """A store of its own in which `count` models, a hundred to an org, name one small tree."""
        count = self.scaled(count)
        bucket = f"refs-{count}"

        def add_refs(store):
            (ref,) = (store / layout.REFS).glob(f"models/bench/{bucket}/main")
            for n in range(1, count):
                copy = store / layout.REFS / f"models/org-{n // 100}/model-{n}/main"
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ref, copy)

        write = partial(_write_noise, {"config.json": 4096})
        return self._dataset(bucket, write, bucket, add_refs)

    def _generated(self, name, sizes):
        return self._dataset(name, partial(_write_noise, sizes))

    def _dataset(self, name, write, bucket=STORE, extend=None):
        directory, record = self.files / PLAIN / name, self._records / name
        if not record.exists():
            print(f"  making {name}", flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            write(directory)
            files = sorted(path for path in directory.rglob("*") if path.is_file())
            digests = {str(path.relative_to(directory)): digest_of(path) for path in files}
            store = self.files / bucket
            cli("publish", directory, f"bench/{name}", "--origin", store, "--move", timeout=1800)
            for path, digest in digests.items():  # one copy on disk and in the page cache
                (store / layout.blob_key(digest)).unlink()
                (store / layout.blob_key(digest)).hardlink_to(directory / path)
            if extend:
                extend(store)
            self._upload(f"{store}/", bucket, "", "--exclude", "blobs/*")
            record.write_text(json.dumps(digests))
        return Dataset(name, directory, json.loads(record.read_text()), bucket)

    def share_with_peers(self, dataset):
        """Put the plain files in MinIO, and have nginx describe them exactly as MinIO does."""
        record = self.etags / dataset.name
        if record.exists():
            return
        self._upload(f"{dataset.directory}/", PLAIN, f"{dataset.name}/")
        lines = []
        listing = self._minio.client.get_paginator("list_objects_v2")
        for item in listing.paginate(Bucket=PLAIN, Prefix=f"{dataset.name}/").search("Contents"):
            os.utime(self.files / PLAIN / item["Key"], (item["LastModified"].timestamp(),) * 2)
            lines.append(f"/{PLAIN}/{item['Key']} '{item['ETag']}';\n")
        record.write_text("".join(lines))

    def _s5cmd(self, *arguments, check=True):
        command = [find_tool("s5cmd"), "--log", "error", "--endpoint-url", self._minio.endpoint]
        subprocess.run([*command, *arguments], check=check, capture_output=not check)

    def _upload(self, directory, bucket, prefix, *flags):
        self.make_bucket(bucket)
        self._s5cmd("--numworkers", "8", "cp", *flags, directory, f"s3://{bucket}/{prefix}")

    def make_bucket(self, bucket):
        if bucket not in self._buckets():
            self._minio.client.create_bucket(Bucket=bucket)

    def empty_bucket(self, bucket):
        self._s5cmd("rm", f"s3://{bucket}/*", check=False)  # it fails if there is nothing

    def stored_bytes(self, bucket):
        listing = self._minio.client.list_objects_v2(Bucket=bucket)
        return sum(item["Size"] for item in listing.get("Contents", []))

    def _buckets(self):
        return [bucket["Name"] for bucket in self._minio.client.list_buckets()["Buckets"]]

    def discard_all(self):
        for directory in (self._records, self.etags, self.files):
            shutil.rmtree(directory)
            directory.mkdir()
        for bucket in self._buckets():
            self.empty_bucket(bucket)


def _write_noise(sizes, directory):
    piece = 64 * MIB
    for name, size in sizes.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with open(directory / name, "wb") as file:
            for offset in range(0, size, piece):
                file.write(noise((directory.name, name, offset), min(piece, size - offset)))
