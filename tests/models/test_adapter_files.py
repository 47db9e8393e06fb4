"""Adapters' files as PEFT writes them, the flags that name them, and where clients may read."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardmesh_common.errors import OperatorError
from shardmesh_models.checkpoints.adapters import read_adapter
from shardmesh_models.errors import ModelError
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.lora import adapter_bytes
from shardmesh_scheduler.adapters.flags import lora_modules
from shardmesh_scheduler.adapters.sources import allowed_location
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from tests.support.adapters import save_adapter
from tests.support.families import save_family

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def saved(tied_model, tmp_path_factory):
    return save_adapter(tied_model, tmp_path_factory.mktemp("saved") / "a", r=4)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "an adapter")


def content(base, folder, **flags):
    settings = EngineSettings(lora_modules=f"a={folder}", **flags)
    return describe_model(str(base), settings).adapters[0].content


def edit(folder, encoding="utf-8", **changes):
    config = json.loads((folder / CONFIG).read_bytes()) | changes
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding, newline="\r\n")


def test_the_digest_follows_the_content_and_not_the_files(tied_model, saved, adapter, tmp_path):
    digest, saving = content(tied_model, saved).digest, {"safe_serialization": False}
    pickled = save_adapter(tied_model, tmp_path / "pickled", r=4, saving=saving)
    edit(adapter, "utf-16", lora_dropout=0.5)
    assert content(tied_model, adapter).digest == content(tied_model, pickled).digest == digest
    edit(adapter, lora_alpha=9)
    other = save_adapter(tied_model, tmp_path / "other", r=4, seed=1)
    assert len({digest, *(content(tied_model, one).digest for one in (adapter, other))}) == 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora to True. DoRA is not applied"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"r": 32}, "has rank 32, and --max-lora-rank allows 16"),
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused_by_name(untied_model, tmp_path, settings, words):
    folder = save_adapter(untied_model, tmp_path / "a", **settings)
    with pytest.raises(ModelError, match=re.escape(words)):
        content(untied_model, folder, max_lora_rank=16)


def test_a_loaded_adapter_of_experts_needs_its_flag(tmp_path):
    base = save_family(tmp_path / "base", "qwen3_moe")
    folder = save_adapter(base, tmp_path / "a", target_modules=["down_proj"])
    model = describe_model(str(base), EngineSettings(enable_lora=True)).architecture
    with pytest.raises(ModelError, match=r"routed experts.* with --lora-experts"):
        read_adapter(folder / WEIGHTS, model, model.lora)
    whole = describe_model(str(base), EngineSettings(lora_modules=f"a={folder}")).architecture
    assert read_adapter(folder / WEIGHTS, whole, whole.lora).has_experts
    assert adapter_bytes(Shard(whole, 0, 1), 2) > adapter_bytes(Shard(model, 0, 1), 2)


@pytest.mark.parametrize("size", [32, 40], ids=["square", "oblong"])
def test_experts_as_older_releases_of_peft_wrote_them_give_the_same_content(tmp_path, size):
    base = save_family(tmp_path / "base", "mixtral", intermediate_size=size)
    folder = save_adapter(base, tmp_path / "a", r=3, target_modules="all-linear", merges=False)
    digest, tensors = content(base, folder).digest, load_file(folder / WEIGHTS)
    experts = json.loads((base / "config.json").read_text())["num_local_experts"]
    for key in [key for key in tensors if re.search("experts.*lora_A", key)]:
        a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
        tensors[key] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, folder / WEIGHTS)
    edit(folder, peft_version="0.18.1")
    assert content(base, folder).digest == digest


def with_nan(folder):
    tensors = load_file(folder / WEIGHTS)
    next(iter(tensors.values()))[1, 2] = torch.nan
    save_file(tensors, folder / WEIGHTS)


def cut_short(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (with_nan, "has NaN or huge values"),
        (cut_short, WEIGHTS),
        (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda folder: (folder / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda folder: edit(folder, r=5), "instead of (5, 72)"),
        (lambda folder: edit(folder, r=0), "a wrong r"),
        (lambda folder: edit(folder, rank_pattern={"(a+)+$": 4}), "repeats a group"),
        (lambda folder: edit(folder, peft_type="IA3"), "only LORA"),
    ],
    ids=range(8),
)
def test_broken_files_get_their_cause(tied_model, adapter, harm, words):
    harm(adapter)
    with pytest.raises(ModelError, match=f"The adapter a cannot be served.*{re.escape(words)}"):
        content(tied_model, adapter)


def test_an_adapter_of_another_model_is_refused(untied_model, saved):
    with pytest.raises(ModelError, match="was trained on this model"):
        content(untied_model, saved)


def test_an_adapter_as_the_model_is_served_on_the_base_that_it_names(tied_model, adapter):
    served = describe_model(str(adapter), EngineSettings())
    assert (served.source.location, served.card.name) == (str(tied_model), str(adapter))
    assert [one.entry.name for one in served.adapters] == [served.card.own_adapter.name]
    edit(adapter, base_model_name_or_path="/gone/with/the/trainer")
    with pytest.raises(ModelError, match=r"names the base model /gone.*--lora-modules"):
        describe_model(str(adapter), EngineSettings())


def test_an_adapter_beside_full_weights_gets_a_notice(model_copy, saved, caplog):
    shutil.copytree(saved, model_copy, dirs_exist_ok=True)
    assert describe_model(str(model_copy), EngineSettings()).adapters == ()
    assert "has an adapter beside full weights" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "a=/x/y, b=org/z=1",
        '["a=/x/y", "b=org/z=1"]',
        json.dumps(['{"name": "a", "path": "/x/y", "base_model_name": "m"}', "b=org/z=1"]),
    ],
)
def test_the_ways_to_write_lora_modules(text):
    assert lora_modules(text) == {"a": "/x/y", "b": "org/z=1"}


@pytest.mark.parametrize("text", ["/x/y", "a=", "a\nb=/x", "a=/x,a=/y"])
def test_wrong_lora_modules(text):
    with pytest.raises(OperatorError, match="--lora-modules"):
        lora_modules(text)


def test_clients_read_only_where_the_operator_allows(tmp_path):
    allowed, secret = tmp_path / "allowed", tmp_path / "allowed-not"
    for folder in (allowed / "a", allowed / "linked file", secret):
        folder.mkdir(parents=True)
    (allowed / "link").symlink_to(secret)
    (allowed / "linked file" / WEIGHTS).symlink_to(secret / WEIGHTS)
    sources = [str(allowed), "my-org/*"]
    for fine in (str(allowed / "a"), "my-org/sql"):
        assert allowed_location(fine, sources) == fine
    folders = secret, allowed / "link", allowed / "linked file", allowed / "../allowed-not"
    for other in (*folders, "other/sql", "my-org/../x", "my-org/a/b", "/", "~", "."):
        with pytest.raises(ModelError, match="--allowed-lora-sources"):
            allowed_location(str(other), sources)
