"""A real S3-compatible server on loopback, which is rclone's."""

import importlib.util
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.processes import PATIENCE_SECONDS, free_address

BUCKET = "bucket"


def can_serve_s3():
    """Whether s3fs and rclone are installed. rclone has had `serve s3` since 1.65."""
    if not (shutil.which("rclone") and importlib.util.find_spec("s3fs")):
        return False
    return "  s3 " in subprocess.run(["rclone", "serve", "--help"], capture_output=True, text=True).stdout


@contextmanager
def s3_server(folder):
    """Yield the variables that send clients to the server, and keep them from looking for credentials elsewhere."""
    (folder / BUCKET).mkdir(parents=True)
    address = free_address()
    host, port = address.split(":")
    command = ["rclone", "serve", "s3", folder, "--addr", address, "--auth-key", "key,secret", "--config", os.devnull]
    with subprocess.Popen([*command, "--log-file", folder / "log", "--cache-dir", folder / "cache"]) as server:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not _listens(host, int(port)):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ENDPOINT_URL_S3": f"http://{address}",
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
        finally:
            server.kill()


def _listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
