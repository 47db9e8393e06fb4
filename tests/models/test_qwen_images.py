"""Qwen's images, with M-RoPE and deepstack, against transformers' processors and models."""

import functools
import hashlib
import itertools
import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardmesh_common.errors import OperatorError
from shardmesh_common.images import decode_image
from shardmesh_models.errors import ModelError
from shardmesh_router.processing.images.placeholders import ImagePlaceholders
from shardmesh_router.processing.images.sources import LoadedImage
from shardmesh_worker.multimodal import qwen
from shardmesh_worker.rank.retained import GroupHandle, Retained
from tests.support import images
from tests.support.engine import ask, engine
from tests.support.images import BIAS, CHATS, assert_sees_like_transformers, noise, turn
from tests.support.oracle import tokenizer_of
from tests.support.qwen_vl import QWEN_VL, as_published, save_qwen_vl
from tests.support.threads import ThreadGroup

LARGE = noise(70, 50, 3)  # 35 tokens
MIXED = [*CHATS, [turn("the fox ", LARGE, noise(50, 3), LARGE, " jumps")]]
SEEDED = {"temperature": 0.9, "seed": 7}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_qwen_vl(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def encodes():
    """The calls of the encoder."""
    with mock.patch.object(
        qwen.QwenEncoder, "features", autospec=True, side_effect=qwen.QwenEncoder.features
    ) as spy:
        yield spy


def ask_about(running, chat, max_tokens=6, **sampling):
    """As a router does."""
    tokenizer = tokenizer_of(running.folder)
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    loaded = [
        LoadedImage(data, hashlib.sha256(data).digest(), *decode_image(data).size)
        for data in images.files_in(chat)
    ]
    placeholders = ImagePlaceholders(running.model.card.images, tokenizer)
    ids, inputs = placeholders.fill(tokenizer.encode(text, add_special_tokens=False), loaded)
    return ask(ids, max_tokens, images=inputs, logprobs=10, logit_bias=BIAS, **sampling)


def assert_all_match(running, chats=MIXED):
    asks = [ask_about(running, chat) for chat in chats]
    for chat, asked, reply in zip(chats, asks, running.generate(*asks), strict=True):
        assert asked.token_ids == images.inputs_of(running.folder, chat)["input_ids"][0].tolist()
        assert_sees_like_transformers(running.folder, chat, reply)


@pytest.mark.parametrize("flags", [{}, {"tp": 3}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("kind", QWEN_VL)
def test_a_batch_of_chunked_prompts(saved, kind, flags):
    with engine(saved(kind), max_num_batched_tokens=23, **flags) as running:
        assert_all_match(running)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_with_padded_graphs_and_late_tokens(saved, kind):
    with engine(saved(kind), tp=2, pp=2, like_a_gpu=True, max_num_batched_tokens=23) as running:
        assert_all_match(running, MIXED[-3:])


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_the_published_form(saved, kind, tmp_path):
    with engine(as_published(saved(kind), tmp_path / "model"), tp=2) as running:
        (reply,) = running.generate(ask_about(running, MIXED[-1]))
    assert_sees_like_transformers(saved(kind), MIXED[-1], reply)


def test_deepstack_reaches_the_last_layer(tmp_path):
    with engine(save_qwen_vl(tmp_path, "qwen3_vl", deepstack_visual_indexes=[0, 1, 2])) as running:
        assert_all_match(running, MIXED[-2:])
        assert running.model.architecture.vision.deepstack_layers == 3


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5"])
def test_the_same_bits_whatever_happens_around_a_request(saved, kind):
    chats = [[turn("the", noise(70, 50, n), "fox", noise(20, 60, n + 9))] for n in range(4)]
    with engine(saved(kind), tp=2) as roomy:
        asks = [ask_about(roomy, chat, 150, **SEEDED) for chat in chats]
        alone = [roomy.generate(one)[0] for one in asks]
        assert {reply.cached_tokens for reply in alone} == {0}  # only their images differ
        assert (again := roomy.generate(*asks)) == alone
        assert all(reply.cached_tokens for reply in again)

        # A new group goes on from the token ids and the images.
        resumed = ask_about(roomy, chats[0], 130, **SEEDED)
        resumed.token_ids.extend(alone[0].token_ids[:20])
        resumed.generated, resumed.cache_salt = 20, "another group"
        assert roomy.generate(resumed)[0].logprobs == alone[0].logprobs[20:]

    memory = str(36 * max(one.kv_block_bytes for one in roomy.ready))
    with engine(saved(kind), tp=2, kv_cache_memory=memory, max_num_batched_tokens=7) as cramped:
        assert cramped.generate(*asks) == alone
        assert cramped.group.planner.preemptions
    with engine(saved(kind), tp=2, pp=2) as pipeline:
        assert pipeline.generate(*asks) == alone


def test_a_cached_prefix_may_end_inside_an_image(saved):
    chats = [[turn(LARGE, words)] for words in ("the fox", "lazy dogs")]
    with engine(saved("qwen3_vl")) as running:
        running.generate(ask_about(running, chats[0]), ask_about(running, CHATS[0]))
        (reply,) = running.generate(asked := ask_about(running, chats[1]))
    (image,) = asked.images
    assert 0 < reply.cached_tokens - image.starts[0] < image.tile_tokens
    assert_sees_like_transformers(running.folder, chats[1], reply)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_5"])
def test_draft_tokens_change_nothing(saved, kind):
    def answer(**flags):
        with engine(saved(kind), **flags) as running:
            asked = ask_about(running, MIXED[-1], 40)
            asked.sampling.logit_bias.update({40: 50, 41: 50})  # so that it repeats itself
            return running.generate(asked), running.passes

    (plain, passes), (drafted, fewer) = answer(), answer(speculative_method="ngram")
    assert drafted == plain
    assert fewer < passes


def test_an_image_is_encoded_once_however_it_is_cut(saved, encodes):
    chats = [[turn(noise(70, 50, n), "and", noise(60, 60, n))] for n in range(3)]
    chats.append([turn(images.SQUARE)])  # it overtakes the others
    with engine(saved("qwen3_vl"), max_num_batched_tokens=9) as running:
        running.generate(*(ask_about(running, chat) for chat in chats))
    files = [call.args[1] for call in encodes.call_args_list]
    assert sorted(files) == sorted(itertools.chain(*map(images.files_in, chats)))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_ranks_share_a_large_image_in_blocks_and_later_stages_hear_of_each(kind, tmp_path):
    model, chat = save_qwen_vl(tmp_path, kind, most_tokens=600), [turn(noise(200, 184), "fox")]
    attend, send = torch.nn.functional.scaled_dot_product_attention, ThreadGroup.send
    blocks, reports = [], []

    def counted(queries, keys, *others, **options):
        if keys.shape[-2] == 2300:  # all patches
            blocks.append(queries.shape[-2])
        return attend(queries, keys, *others, **options)

    def reported(group, x, peer):
        if x.tolist() == [1] and peer == 2:
            reports.append(x)
        send(group, x, peer)

    with (
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", counted),
        mock.patch.object(ThreadGroup, "send", reported),
        engine(model, tp=2, pp=2) as running,
    ):
        (reply,) = running.generate(ask_about(running, chat))
    full_layers = 1 if kind == "qwen2_5_vl" else 3
    assert sorted(blocks) == sorted([1024, 1024, 252] * full_layers)
    assert len(reports) >= 2 * (full_layers + 3)  # two rounds of each attention and each MLP
    assert_sees_like_transformers(model, chat, reply)


def test_a_rank_that_keeps_its_process_encodes_an_image_again_with_its_new_peer(saved):
    model, chat = saved("qwen3_vl"), [turn(noise(60, 60), "fox")]
    survivor = Retained(group=GroupHandle())
    for _ in range(2):
        with engine(model, tp=2, kept=[survivor, Retained()]) as running:
            (reply,) = running.generate(ask_about(running, chat))
        assert_sees_like_transformers(model, chat, reply)


def test_a_quantized_decoder_and_a_partly_quantized_encoder(saved, tmp_path):
    fp8, plain = (shutil.copytree(saved("qwen3_vl"), tmp_path / name) for name in ("fp8", "plain"))
    tensors, quantized = load_file(plain / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("_proj.weight", "fc1.weight"))]:
        quantized[key] = (4 * tensors[key]).to(torch.float8_e4m3fn)
        quantized[f"{key}_scale_inv"] = torch.full((1, 1), 0.25)
        tensors[key] = quantized[key].bfloat16() / 4
    save_file(tensors, plain / "model.safetensors")
    save_file(tensors | quantized, fp8 / "model.safetensors")
    config = json.loads((fp8 / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (fp8 / "config.json").write_text(json.dumps(config))
    with engine(fp8) as running:
        (reply,) = running.generate(ask_about(running, MIXED[-1]))
    assert_sees_like_transformers(plain, MIXED[-1], reply)


@pytest.mark.parametrize(
    ("weight", "scale"), [("weight", "weight_scale_inv"), ("qweight", "scales")]
)
def test_an_encoder_that_is_quantized_undeclared_is_refused(saved, tmp_path, weight, scale):
    file = shutil.copytree(saved("qwen3_vl"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    (key,) = (key for key in tensors if key.endswith("visual.blocks.1.attn.qkv.weight"))
    module = key.removesuffix("weight")
    tensors[module + weight] = tensors.pop(key).to(torch.float8_e4m3fn)
    save_file(tensors | {module + scale: torch.ones(1, 1)}, file)
    words = r"visual\.blocks\.1\.attn\.qkv\..* text alone"
    with pytest.raises(ModelError, match=words), engine(file.parent):
        pass


def test_the_operator_can_lower_the_pixels_of_an_image(saved, tied_model):
    chat, lower = [turn("the fox ", LARGE)], {"mm_processor_kwargs": '{"max_pixels": 1000}'}
    with engine(saved("qwen3_vl"), **lower) as running:
        (image,) = (asked := ask_about(running, chat)).images
        assert 0 < image.tile_tokens <= 1000 / 8**2
        assert len(running.generate(asked)[0].token_ids) == 6
    for flags in (lower, {"mm_processor_kwargs": '{"fps": 2}'}, {"mm_processor_kwargs": "[]"}):
        with pytest.raises(OperatorError, match="mm-processor-kwargs"), engine(tied_model, **flags):
            pass
