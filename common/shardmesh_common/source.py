"""The installed source, by content. Two builds with one version number can differ."""

import hashlib
import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path

PROTOCOL = "shardmesh_protos"
_PACKAGES = (
    PROTOCOL,
    *(f"shardmesh_{name}" for name in ("cli", "common", "models", "scheduler", "worker")),
)


def source_digests(packages: Iterable[str] = _PACKAGES) -> dict[str, str]:
    """Python files only, since each host may compile its own kernels."""
    digests = {}
    for package in packages:
        spec = importlib.util.find_spec(package)
        if not spec or not spec.origin:
            continue
        folder = Path(spec.origin).parent
        for file in folder.rglob("*.py"):
            if file.stem.isidentifier() and (content := _read(file)) is not None:
                name = file.relative_to(folder.parent).as_posix()
                digests[name] = hashlib.sha256(content).hexdigest()[:16]
    return digests


def differing_files(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes().replace(b"\r\n", b"\n")
    except OSError:  # an install is under way
        return None
