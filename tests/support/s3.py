"""A local S3 server (moto's), behind a relay that can drop connections. The fixture is `s3`."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import uuid
from contextlib import suppress

import pytest

_SERVE = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

_NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class _Relayed(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            while True:
                source = select.select([self.request, upstream], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or self.server.drops(data):
                    return
                (upstream if source is self.request else self.request).sendall(data)


class Bucket(socketserver.ThreadingTCPServer):
    """An empty bucket at `url`. `client` is a boto3 client that bypasses the relay.

    `drops` sees each chunk that passes either way, and cuts its connection by returning True.
    """

    daemon_threads = True

    def __init__(self, port):
        import boto3

        super().__init__(("127.0.0.1", 0), _Relayed)
        self.port = port
        self.name = f"bucket-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket=self.name)
        self.mend()

    def mend(self):
        self.drops = lambda data: False

    def drop_after(self, size, *, once=False, then=lambda: None):
        """Cut the connection that carries the `size`-th byte from now, and unless `once` every later one."""

        def drops(data):
            nonlocal size
            size -= len(data)
            if size < 0:
                then()
                if once:
                    self.mend()
            return size < 0

        self.drops = drops

    def before_download(self, key, action, *, times=1):
        """Call `action` between a reader's look at `key` and its request for the bytes."""

        def drops(data):
            nonlocal times
            if times and data.startswith(f"GET /{self.name}/{key} ".encode()):
                times -= 1
                action()
            return False

        self.drops = drops

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(found["Key"] for page in pages for found in page.get("Contents", []))

    def unfinished_uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])]


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("moto")
    with subprocess.Popen(
        [sys.executable, "-c", _SERVE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **_NO_CLOUD},
    ) as server:
        yield int(server.stdout.readline())


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A `Bucket`. This process and its children reach it by its URL, and can reach no other S3."""
    fsspec, s3fs = pytest.importorskip("fsspec"), pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in _NO_CLOUD.items():
        monkeypatch.setenv(name, value)
    with Bucket(s3_server) as bucket:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
        monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", bucket.endpoint)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": bucket.endpoint})
        threading.Thread(target=bucket.serve_forever, args=(0.05,), daemon=True).start()
        yield bucket
        bucket.shutdown()
        s3fs.S3FileSystem.clear_instance_cache()
