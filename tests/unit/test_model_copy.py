"""A worker looks at its weights while someone copies them into place."""

import asyncio
import hashlib
import threading

import pytest

from shardmesh_protos.v1.membership_pb2 import ModelSource
from shardmesh_worker.agent import model_copy as module


@pytest.mark.parametrize("written_bytes", [0, 100])
def test_a_file_that_is_overwritten_while_it_is_inspected(model_copy, monkeypatch, written_bytes):
    file, shares, reported = model_copy / "model.safetensors", [], threading.Event()
    content = file.read_bytes()[:-4] + b"new!"
    read_checkpoint, file_hash = module.read_checkpoint, module.file_hash

    def read_and_begin_to_copy(*arguments):
        stored = read_checkpoint(*arguments)
        file.write_bytes(content[:written_bytes])
        return stored

    def finish_the_copy_and_hash(*arguments):
        file.write_bytes(content)
        digest = file_hash(*arguments)
        assert reported.wait(30)
        return digest

    def report(phase):
        if phase.name == "hashing" and phase.progress:
            shares.append(phase.progress)
            reported.set()

    async def inspect_during_and_after():
        config = (model_copy / "config.json").read_text()
        source = ModelSource(location=str(model_copy), config_json=config)
        copy = module.ModelCopy(source, None, report)
        with monkeypatch.context() as patch:
            patch.setattr(module, "read_checkpoint", read_and_begin_to_copy)
            patch.setattr(module, "file_hash", finish_the_copy_and_hash)
            during = await copy.inspect()
        return during, await copy.inspect()

    during, after = asyncio.run(inspect_during_and_after())
    assert max(shares) == 1
    assert after.hashes == {file.name: hashlib.sha256(content).hexdigest()}
    # By this, the scheduler knows to load the files again.
    assert during.identity != after.identity
