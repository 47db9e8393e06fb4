import pytest


@pytest.fixture(scope="session")
def client(shared_mesh):
    return shared_mesh.openai()
