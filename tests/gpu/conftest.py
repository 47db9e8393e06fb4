"""The same tests run on a GPU, or on the CPU under Triton's interpreter."""

import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support", "tests.gpu.device")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        items[:] = [item for item in items if not item.get_closest_marker("hardware")]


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
