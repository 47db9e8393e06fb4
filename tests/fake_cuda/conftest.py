import gc

import pytest
import torch

from tests.support.families import save_family
from tests.support.quantized import save_quantized

pytest.register_assert_rewrite("tests.fake_cuda.fake_driver", "tests.fake_cuda.fake_rank")


@pytest.fixture(autouse=True)
def _cuda_build():
    assert torch.version.cuda, "These tests need torch's CUDA build. Run: make test-fake-cuda"


@pytest.fixture
def rank(monkeypatch):
    from tests.fake_cuda.fake_rank import FakeRank

    gc.freeze()  # a rank collects garbage several times, and torch has many objects
    return FakeRank(monkeypatch)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def every_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every kernel")
    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "num_experts": 8}
    source = save_family(folder / "source", "qwen3_moe", **sizes)
    return save_quantized(source, folder, "gptq", 8, order="own")[0]
