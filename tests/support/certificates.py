import shutil
import subprocess

import pytest


def make_certificate(folder):
    """It is its own authority, and valid for loopback and for a mesh. Laid out for --mesh-tls."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder.mkdir(exist_ok=True)
    names = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1,DNS:shardmesh"]
    files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    shutil.copy(folder / "tls.crt", folder / "ca.crt")
    return folder
