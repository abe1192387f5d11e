"""An S3 server on loopback: MinIO where it is installed, else moto."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from support import find_tool, free_port, is_listening, wait_until

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "modelcache-test",
    "AWS_SECRET_ACCESS_KEY": "modelcache-test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass
class Bucket:
    endpoint: str
    name: str
    client: object

    @property
    def location(self):
        return f"s3://{self.name}"

    @property
    def flags(self):
        return ["--origin", self.location, "--endpoint-url", self.endpoint]


class S3Server:
    def __init__(self, port, is_real):
        self.port = port
        self.is_real = is_real
        self.endpoint = f"http://127.0.0.1:{port}"
        self.client = boto3.client("s3", endpoint_url=self.endpoint)

    def answers(self):
        with suppress(BotoCoreError, ClientError):
            return is_listening(self.port) and self.client.list_buckets()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self.endpoint, name, self.client)


@contextmanager
def s3_server(directory):
    """Needs DUMMY_AWS in the environment."""
    port, minio = free_port(), find_tool("minio")
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", directory]
        command += ["--certs-dir", f"{directory}.certs"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {
        "MINIO_ROOT_USER": DUMMY_AWS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": DUMMY_AWS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            server = S3Server(port, is_real=bool(minio))
            wait_until(server.answers, "the S3 server", timeout=60)
            yield server
        finally:
            process.kill()
