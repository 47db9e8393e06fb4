"""Images through the whole mesh, against transformers' processors and models."""

import base64
import contextlib
import http.server
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from shardmesh import InvalidRequestError
from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.model import Model
from shardmesh_router.validation import validate
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from tests.support import images
from tests.support.downloads import downloaded
from tests.support.images import (
    BIAS,
    CHATS,
    SQUARE,
    assert_sees_like_transformers,
    encoded,
    noise,
    turn,
)
from tests.support.mesh import ENDLESS, greedy, serving
from tests.support.oracle import PROMISED
from tests.support.qwen_vl import save_qwen_vl

FLOAT32 = "--dtype=float32"
ASK = greedy(6, logprobs=10, logit_bias=BIAS)


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        elsewhere = f"http://localhost:{self.server.server_port}/square"
        moved = {"/moved": "/square", "/away": elsewhere, "/loop": "/loop"}.get(self.path)
        self.server.asked.append(self.headers["Host"])
        self.send_response(302 if moved else 404 if self.path == "/none" else 200)
        self.send_header("Location", moved)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(bytes(33 * 2**20) if self.path == "/huge" else SQUARE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def tiles(tmp_path_factory, files):
    """Idefics3 on three uneven shards, with steps that end in the middle of tiles."""
    model = images.save_idefics3(tmp_path_factory.mktemp("idefics3"))
    allowed = f"--allowed-media-domains=a.example,127.0.0.1:{files.server_port}"
    with serving(model, "-tp", 3, "--max-num-batched-tokens", 23, allowed, FLOAT32) as mesh:
        mesh.model = model
        yield mesh
        assert "Traceback" not in mesh.serve.log


def check_together(mesh, model):
    with ThreadPoolExecutor(len(CHATS)) as pool:
        replies = list(pool.map(lambda chat: mesh.client.chat(chat, ASK), CHATS))
    for chat, reply in zip(CHATS, replies, strict=True):
        assert reply.usage.prompt_tokens == images.inputs_of(model, chat)["input_ids"].shape[1]
        assert_sees_like_transformers(model, chat, reply)
    assert mesh.group().epoch == 1


def check_the_prefix_cache(mesh, model):
    for seed, was_seen in [(5, False), (6, False), (5, True)]:
        chat = [turn(noise(40, 40, seed), "lazy dogs greet the quick brown café owners " * 3)]
        reply = mesh.client.chat(chat, ASK)
        assert_sees_like_transformers(model, chat, reply)
        assert reply.usage.cached_tokens > 16 if was_seen else reply.usage.cached_tokens == 0


def over_http(mesh, url):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "the fox"}]}]
    body = {"messages": messages, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    status, text = mesh.http(
        "/v1/chat/completions", body | {"ignore_eos": True, "logit_bias": BIAS}
    )
    answer = json.loads(text)
    return answer["choices"][0]["token_ids"] if status == 200 else (status, answer["error"])


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def test_tiles_in_a_batch_of_chunked_prompts(tiles):
    assert {rank.transport for rank in tiles.group().ranks} == {"shared-memory"}
    check_together(tiles, tiles.model)
    expected = images.inputs_of(tiles.model, CHATS[1])["input_ids"][0].tolist()
    assert tiles.client.tokenize(CHATS[1]) == expected


def test_images_in_responses_and_messages_and_in_their_tool_results(tiles):
    def text_of(path, body, pick):
        asked = {"temperature": 0, "ignore_eos": True, "logit_bias": BIAS}
        status, text = tiles.http(path, body | asked)
        assert status == 200, text
        return pick(json.loads(text))

    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": data_url(SQUARE).partition(",")[2],
    }
    image, block = (
        {"type": "input_image", "image_url": data_url(SQUARE)},
        {"type": "image", "source": source},
    )
    shown = {"role": "user", "content": [{"type": "image", "image": SQUARE}]}
    result = {"role": "tool", "content": ""}
    for ours, item, content in [
        ([shown], {"role": "user", "content": [image]}, [block]),
        (
            [result, shown],
            {"type": "function_call_output", "output": [image]},
            [{"type": "tool_result", "content": [block]}],
        ),
    ]:
        expected = tiles.client.chat(ours, ASK).text
        body = {"input": [item], "max_output_tokens": 6}
        assert (
            text_of("/v1/responses", body, lambda x: x["output"][0])["content"][0]["text"]
            == expected
        )
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6}
        assert text_of("/v1/messages", body, lambda x: x["content"][0]["text"]) == expected


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ('{"image": 1, "video": 0}', "1 images at most"),
        ('{"image": {"count": 1}}', "1 images at most"),
        ("image=0,audio=2", "--limit-mm-per-prompt allows none"),
    ],
)
def test_the_operator_can_lower_the_limit_on_images(tiles, limit, words):
    card = describe_model(str(tiles.model), EngineSettings(limit_mm_per_prompt=limit)).card
    parts = [{"type": "image_url", "image_url": data_url(SQUARE)}] * 2
    with pytest.raises(Invalid, match=words):
        Model(card).images_of(validate(Chat, {"messages": [{"role": "user", "content": parts}]}))


def test_the_prefix_cache_tells_images_apart(tiles):
    check_the_prefix_cache(tiles, tiles.model)


def test_every_way_to_send_an_image_gives_one_answer(tiles, files):
    expected = tiles.client.chat(CHATS[0], ASK).token_ids
    wrapped = f"data:;base64,{base64.encodebytes(SQUARE).decode().rstrip().rstrip('=')}"
    padded = data_url(SQUARE + bytes(9 * 2**20))  # past the limit for text
    for url in (data_url(SQUARE), wrapped, padded, f"{files.url}/square", f"{files.url}/moved"):
        assert over_http(tiles, url) == expected


def test_a_bad_image_is_refused_by_its_field(tiles, files):
    files.asked.clear()
    for url, words in [
        (f"http://localhost:{files.server_port}/square", "--allowed-media-domains"),
        (f"http://127.0.0.1:{tiles.http_port}/health", "--allowed-media-domains"),
        (f"{files.url}/away", "--allowed-media-domains"),
        (f"file://{tiles.model}/config.json", "data URL"),
        (f"{files.url}/loop", "redirects"),
        (f"{files.url}/none", "answered 404"),
        (f"{files.url}/huge", "32 MiB"),
        ("data:image/png;base64,*", "base64"),
        (data_url(b"<svg/>"), "not a JPEG"),
        (data_url(SQUARE[:-40]), "cut short"),
        (data_url(encoded(Image.new("1", (9000, 9000)))), "Scale it down"),
        (data_url(noise(201, 1)), "Crop or pad"),
    ]:
        status, error = over_http(tiles, url)
        assert (status, error["param"]) == (400, "messages[0].content[0]")
        assert words in error["message"]
    assert set(files.asked) == {f"127.0.0.1:{files.server_port}"}
    for chat, words in [
        ([turn(*[SQUARE] * 17)], "may have 16"),
        ([turn(SQUARE, role="system")], "Only a user's"),
        ([turn(SQUARE, "<image>")], "2 times, for 1"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            tiles.client.chat(chat, ASK)


def test_a_stream_with_images_outlives_a_rank(tiles):
    with contextlib.closing(tiles.client.stream(CHATS[2], ENDLESS)) as stream:
        tokens = list(next(stream).token_ids)
        psutil.Process(tiles.group().ranks[1].pid).kill()
        while tiles.group().epoch == 1 or not tiles.group().running:
            tokens += next(stream).token_ids
        enough = len(tokens) + 300
        while len(tokens) < enough:
            tokens += next(stream).token_ids
    assert tokens == tiles.client.chat(CHATS[2], greedy(len(tokens), cache_salt="new")).token_ids


def test_mllama_attends_to_images(tmp_path):
    with serving(model := images.save_mllama(tmp_path), FLOAT32) as mesh:
        check_together(mesh, model)
        check_the_prefix_cache(mesh, model)


def test_qwen_in_a_pipeline_of_two_shards(tmp_path):
    model = save_qwen_vl(tmp_path, "qwen3_vl", most_tokens=300)
    with serving(model, "-tp", 2, "-pp", 2, "--max-num-batched-tokens", 23, FLOAT32) as mesh:
        check_together(mesh, model)
        large = noise(300, 200)  # the ranks share its patches
        reply = mesh.client.chat(chat := [turn(large, "the fox")], ASK)
        assert_sees_like_transformers(model, chat, reply)
        assert over_http(mesh, data_url(large)) == reply.token_ids

        video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        body = {"messages": [{"role": "user", "content": [video]}]}
        status, text = mesh.http("/v1/chat/completions", body)
        assert (status, json.loads(text)["error"]["param"]) == (400, "messages[0].content")
        assert "Videos are not supported" in text


def test_the_real_model(tmp_path):
    """With tiles of the real size, but fewer of them."""
    model = shutil.copytree(downloaded(images.REAL_VISION_MODEL), tmp_path / "model")
    file = model / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 512}}))
    chat = [turn(encoded(Image.new("RGB", (64, 48), "red")), "What colour is this? One word.")]
    with serving(model) as mesh:
        reply = mesh.client.chat(chat, greedy(4, logprobs=5))
    assert reply.usage.prompt_tokens == images.inputs_of(model, chat)["input_ids"].shape[1]
    assert "red" in reply.text.lower()
    assert_sees_like_transformers(model, chat, reply, PROMISED)
