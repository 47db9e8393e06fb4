import json
import shutil

import pytest

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_scheduler.fingerprint import ModelIdentity
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from tests.support.checkpoints import edit_config


def fingerprint(folder, copies=({"a": "1", "b": "2"},), **flags):
    identity = ModelIdentity(describe_model(str(folder), EngineSettings(**flags)))
    identity.freeze([WeightsCopy(hashes=hashes, dtype="bfloat16") for hashes in copies])
    return identity.fingerprint


def test_a_fingerprint_follows_what_changes_answers_and_nothing_else(tied_model, model_copy):
    assert {
        fingerprint(model_copy),
        fingerprint(tied_model, served_model_name="other", seed=1, max_model_len=99),
        fingerprint(tied_model, tensor_parallel_size=2, dtype="bfloat16"),
        fingerprint(tied_model, [{"a": "1"}, {"b": "2"}], pipeline_parallel_size=2),
    } == {fingerprint(tied_model)}

    (template := model_copy / "own.jinja").write_text("{{ messages }}")
    found = [
        fingerprint(tied_model),
        fingerprint(tied_model, [{"a": "1", "b": "3"}]),
        fingerprint(tied_model, quantization="int8"),
        fingerprint(tied_model, dtype="float32"),
        fingerprint(tied_model, chat_template=str(template)),
    ]
    edit_config(model_copy, rms_norm_eps=0.1)
    found.append(fingerprint(model_copy))
    tokenizer = json.loads((model_copy / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (model_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    found.append(fingerprint(model_copy))
    assert len({*found}) == len(found)


def test_a_broken_template_is_refused_wherever_it_is_kept(model_copy, tmp_path):
    template, broken = model_copy / "chat_template.jinja", "fine\n{% for %}"
    template.write_text(
        "{% for m in messages %}{% generation %}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert fingerprint(model_copy)

    def require_refusal(**flags):
        with pytest.raises(OperatorError, match="error in line 2"):
            fingerprint(model_copy, **flags)

    template.write_text(broken)
    require_refusal()
    require_refusal(chat_template=str(shutil.move(template, tmp_path / "own.jinja")))
    for stored in (broken, [{"name": "default", "template": broken}]):
        (model_copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
        require_refusal()
