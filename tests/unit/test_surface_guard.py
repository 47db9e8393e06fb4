"""The guard of the released surface, on one copy of the source with every change made at once."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from surface.__main__ import RELEASED, guard
from surface.compare import losses

ROOT = Path(__file__).parents[2]
FOLDERS = ("cli", "common", "deploy", "docs", "models", "protos", "router", "scheduler", "sdk")
FOLDERS += ("shard_worker",)
SUFFIXES = {".json", ".md", ".proto", ".py", ".yaml"}
# What the guard must report, for a replacement in all files of a folder. Only public names are
# replaced, so that private code can move.
LOSSES = {
    'inference.proto: Field "6" with name "thoughts"': (
        "protos",
        "reasoning = 6;",
        "thoughts = 6;",
    ),
    "sdk: shardmesh.ToolCall: Public object was removed": ("sdk", '    "ToolCall",\n', ""),
    "sdk: shardmesh.Client.__init__(max_retries): ": ("sdk", "max_retries", "retries"),
    "sdk: shardmesh.LLM.chat(add_generation_prompt): ": ("sdk", "add_generation_prompt", "opens"),
    "flags: shardmesh status: --watch": ("cli", "watch", "follow"),
    "flags: shardmesh status, environment: SHARDMESH_WATCH": None,
    "flags: shardmesh status, config file: watch": None,
    "flags: shardmesh: run-batch": ("cli", '"run-batch"', '"run-rows"'),
    "flags: shardmesh serve: -tp is --tensor-parallel-size": ("cli", '"-tp"', '"-t"'),
    "flags: shardmesh serve: --swap-space=": ("cli", "swap-space=", "swap="),
    "flags: shardmesh serve, config file: swap-space": None,
    "flags: shardmesh serve: --dtype=half": ("scheduler", '"half"', '"halved"'),
    "routes: router /detokenize: POST": ("router", 'post("/detokenize"', 'put("/detokenize"'),
    "routes: router /version": ("router", '"/version"', '"/release"'),
    "metrics: router shardmesh_recoveries_total": ("router", '"recoveries"', '"resumptions"'),
    "metrics: scheduler shardmesh_diagnoses_total: code": ("scheduler", '"code"', '"cause"'),
    "metrics: worker shardmesh_rank_restarts_total": ("shard_worker", '"restarts"', '"starts"'),
    "codes: diagnoses: collective-slow": (".", '"collective-slow"', '"slow-collective"'),
    "helm: values.schema.json: cacheClaim": ("deploy", "cacheClaim", "cacheVolume"),
    "reports: status --json: address": ("cli", '"address"', '"cell"'),
    "reports: doctor --json: hosts[].gpus[].bus_id": ("cli", '"bus_id"', '"bus"'),
    "reports: plan --json: kv_cache_tokens": ("cli", '"kv_cache_tokens"', '"tokens"'),
    "reports: bench --json: total_cached_tokens": ("cli", '"total_cached_tokens"', '"cached"'),
    "reports: batch results: response.status_code": ("cli", '"status_code"', '"status"'),
    "http: /tokenize request: return_token_strs": ("router", "return_token_strs", "with_strs"),
    "http: /v1/completions request: user": ("router", '"user", "metadata"', '"metadata"'),
    "http: /v1/completions reply: usage.total_tokens": ("router", '"total_tokens"', '"tokens"'),
    "http: /v1/chat/completions stream: choices[].stop_reason": ("router", '"stop_reason"', '"by"'),
}
# What each file of the copy's snapshot has gained by those.
ADDITIONS = {
    "flags.yaml": "SHARDMESH_FOLLOW",
    "routes.yaml": "/release",
    "metrics.yaml": "shardmesh_resumptions_total",
    "helm.yaml": "cacheVolume",
    "reports.yaml": "hosts[].gpus[].bus'",
    "http.yaml": "with_strs",
    "codes.yaml": "slow-collective",
    "sdk.pyi": "def ping(self)",
    "shardmesh_protos/v1/inference.proto": "message Added",
}
OTHER_CHANGES = [
    ("docs", "## `collective-slow`", "## `collective-slow`\n## `slow-collective`"),
    ("sdk", "    def close(self)", "    def ping(self): ...\n    def close(self)"),
    ("protos", "message Diagnosis {", "message Added {}\nmessage Diagnosis {"),
]


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """The snapshot of the changed copy."""
    source, snapshot = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("snapshot")
    shutil.copy(ROOT / "pyproject.toml", source)
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    texts = {x: x.read_text() for x in source.rglob("*") if x.suffix in SUFFIXES}
    for folder, old, new in [*filter(None, LOSSES.values()), *OTHER_CHANGES]:
        files = [x for x, text in texts.items() if old in text and source / folder in x.parents]
        assert files, f"{folder} has no {old!r} any more. Choose another change."
        for file in files:
            texts[file] = texts[file].replace(old, new)
            file.write_text(texts[file])
    write = "from surface.snapshot import *; import sys; write(*map(Path, sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", write, source, snapshot], cwd=ROOT, check=True)
    return snapshot


@pytest.fixture(scope="module")
def lost(changed):
    return losses(RELEASED, changed)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def _contents(folder):
    return {x.relative_to(folder): x.read_text() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_removal_or_a_rename_is_reported(lost, loss):
    place, _, name = loss.rpartition(": ")
    assert any(line.startswith(place) and name in line for line in lost), "\n".join(lost)


@pytest.mark.parametrize(("file", "name"), ADDITIONS.items())
def test_an_addition_is_seen_and_is_no_loss(changed, lost, file, name):
    assert name in (changed / file).read_text()
    assert name not in (RELEASED / file).read_text()
    assert name not in "".join(lost)


def test_recording_refuses_to_drop_anything(changed, released):
    with pytest.raises(SystemExit, match=r"(?s)has lost:.*--watch.*Put each back"):
        guard(released, changed, record=True)
    assert _contents(released) == _contents(RELEASED)


def test_additions_of_every_kind_pass_and_are_guarded_once_recorded(released, tmp_path):
    later = shutil.copytree(RELEASED, tmp_path / "later")
    for file, text in _contents(later).items():
        grown = {
            ".proto": f"{text}message Added {{}}\n",
            ".pyi": text.replace("max_retries=2", "max_retries=2, added=None"),
            ".yaml": text.replace(": [", ": [added, ", 1) + "another place: [added]\n",
        }
        (later / file).write_text(grown[file.suffix])
    guard(released, later, record=False)
    assert _contents(released) == _contents(RELEASED)
    guard(released, later, record=True)
    kinds = {line.partition(":")[0] for line in losses(released, RELEASED)}
    assert kinds == {"inference.proto", "sdk", *(file.stem for file in RELEASED.glob("*.yaml"))}
