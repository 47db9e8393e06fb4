"""The same tests run on a GPU, or on the CPU under Triton's interpreter."""

import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support", "tests.gpu.device", "tests.gpu.near_ties")

# NVIDIA's containers set it, which would round the inputs of float32 matmuls to 11 bits.
os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"
torch.set_float32_matmul_precision("highest")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run one test in so many")
    parser.addoption("--first", type=int, default=0, help="starting with this one")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    from tests.gpu.device import FULL_SIZE, ON_GPU

    for marker, can_run in [("hardware", ON_GPU), ("full_size", FULL_SIZE)]:
        items[:] = [item for item in items if can_run or not item.get_closest_marker(marker)]
    items[:] = items[config.option.first :: config.option.every]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tied_model(tmp_path_factory):
    from tests.support.checkpoints import save_tied_model

    return save_tied_model(tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="session")
def untied_model(tmp_path_factory):
    from tests.support.checkpoints import save_untied_model

    return save_untied_model(tmp_path_factory.mktemp("untied"))
