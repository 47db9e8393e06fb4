"""The tests of tests/gpu that `gpu-check` runs, by the names that its report gives them."""

# Each has files and options for pytest. They run side by side, the longest first.
CHECKS = {
    "the whole mesh": ["test_mesh.py"],
    "the check at warm-up": ["test_kernel_check.py", "-k", "not test_a_group"],
    "parity with transformers": ["test_parity.py"],
    "graphs against eager": ["test_graphs.py"],
    "speculation": ["test_speculation.py"],
    "adapters and encoders": ["test_adapters_and_encoders.py"],
    "families": ["test_families.py"],
    "attention kernels": ["test_attention.py", "test_latent_attention.py"],
    "tuning": ["test_tuning.py"],
    "sampling kernels": ["test_sampling.py"],
    "row kernels": ["test_rows.py", "test_matmul.py", "test_recurrence.py"],
}
# On a GPU these mostly wait for Triton's compiler, so their tests are dealt to so many processes.
PROCESSES = {
    "the check at warm-up": 4,
    "graphs against eager": 2,
    "speculation": 2,
    "families": 2,
    "attention kernels": 2,
}
# Ranks that share a GPU take turns on it for each all-reduce, and every other process adds a turn.
CHECKS_ALONE = {
    "two ranks": ["test_two_ranks.py"],
    "two ranks with wrong kernels": ["test_kernel_check.py", "-k", "test_a_group"],
}


def pytest_arguments(*selection: str) -> list[str]:
    """Verbose, so that the log of a check that is stopped names the test that it was in."""
    plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider"]
    chosen = [f"tests/gpu/{one}" if one.endswith(".py") else one for one in selection]
    return ["-m", "pytest", *plugins, "-v", "-rA", "--tb=short", *chosen]
