"""A bucket made the way a fleet on rclone makes it: imported, mounted and loaded by name."""

import json
import os
import subprocess

import pytest

from support import REPO, cli_json, require
from support.mounts import Mount

pytestmark = [pytest.mark.models, pytest.mark.timeout(600)]

LOADERS = REPO / ".tools/models/bin"
NAME = "sentence-transformers/all-MiniLM-L6-v2"
EMBED = f"""
from sentence_transformers import SentenceTransformer
print(SentenceTransformer({NAME!r}, device="cpu").encode("A cache of models.").tolist())
"""


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_synced_download_is_imported_mounted_and_loaded_by_name(s3, bucket, tmp_path):
    require((LOADERS / "python").exists(), "the loaders that scripts/test installs")
    home, old = tmp_path / "downloader", s3.new_bucket()
    wanted = ["--include", "*.json", "--include", "*.txt", "--include", "model.safetensors"]
    run(LOADERS / "hf", "download", NAME, *wanted, HF_HOME=home, HF_HUB_CACHE=home / "hub")
    # As `aws s3 sync` does it: symlinks are followed, and become plain objects.
    for path in filter(os.path.isfile, (home / "hub").rglob("*")):
        old.client.upload_file(str(path), old.name, str(path.relative_to(home)))

    report = cli_json("import", old.location, "--settle", 0, "--filtered", *bucket.flags)
    assert len(report["imported"]) == 1

    def embed(cache):
        variables = {"HF_HOME": tmp_path / "user", "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 1}
        return json.loads(run(LOADERS / "python", "-c", EMBED, **variables))

    with Mount(tmp_path / "node", bucket.flags) as node:
        vector = embed(node.start().path / "hub")
        assert node.status()["network_bytes"] > 80e6
        main = f"hub/models--{NAME.replace('/', '--')}/refs/main"
        assert (node.path / main).read_text() == (home / main).read_text()
    assert len(vector) == 384 and vector == embed(home / "hub")
