"""Responses and Messages with their official clients, on a mesh with a command line for vLLM.

The model's weights are random. A bias ends its reasoning, and grammars make it call tools.
"""

import json
import shutil
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from shardmesh import Client
from tests.support import chats
from tests.support.checkpoints import byte_level_tokenizer, edit_config
from tests.support.hub import NAME, hub_with
from tests.support.mesh import WITH_TOKEN, greedy, serving
from tests.support.oracle import PROMISED, assert_matches_transformers

KEY, CONTEXT = "second key", 2000
ROPE = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in chats.TOOLS]
CLIENT_TOOLS = [
    {"name": "weather", "input_schema": chats.WEATHER, "cache_control": {"type": "ephemeral"}}
]


class Verdict(pydantic.BaseModel):
    sky: Literal["clear", "grey"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tied_model):
    folder = shutil.copytree(tied_model, tmp_path_factory.mktemp("agents") / "model")
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    thinks = chats.TEMPLATES["qwen3_coder", 0].replace("assistant:", f"assistant:{chats.THINKING}")
    thinks = thinks.replace("{{ message.content }}", "{{ message.thinking }}|{{ message.content }}")
    tokenizer.chat_template = {
        "default": "{{ style }}" + thinks.replace("if tools", "if false"),
        "tool_use": thinks,
    }
    tokenizer.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    return folder


@pytest.fixture(scope="module")
def mesh(folder):
    flags = ["--served-model-name", "first", "other", "--api-key", "one", KEY, "--async-scheduling"]
    flags += ["--max-model-len", "2k", "--download-dir", folder.parent / "downloads"]
    flags += ["--hf-overrides", json.dumps({"rope_parameters": ROPE}), "--max-logprobs", 300]
    flags += ["--override-generation-config", '{"max_new_tokens": 1500}']
    flags += ["--default-chat-template-kwargs", '{"style": "dry"}', "--no-enable-log-requests"]
    with hub_with(folder, wait_for_weights=lambda: None) as (hub, _):
        env = WITH_TOKEN | {"HF_HOME": str(folder.parent / "home"), "HF_ENDPOINT": hub}
        with serving(NAME, *flags, env=env) as mesh, Client(mesh.grpc, api_key=KEY) as mesh.client:
            yield mesh
            assert "Traceback" not in mesh.serve.log and "A request ended" not in mesh.serve.log


@pytest.fixture(scope="module")
def client(mesh):
    return mesh.openai().with_options(api_key=KEY)


@pytest.fixture(scope="module")
def claude(mesh):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{mesh.http_port}",
        api_key=KEY,
        max_retries=0,
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as claude:
        yield claude


@pytest.fixture(scope="module")
def sampling(mesh):
    return {"seed": 1, "logit_bias": {mesh.client.tokenize("</think>")[0]: 4}}


def test_the_flags_have_their_effects(mesh, client, folder, tmp_path):
    assert [(one.id, one.max_model_len) for one in client.models.list()] == [
        *(("first", CONTEXT), ("other", CONTEXT))
    ]
    assert client.completions.create(model="other", prompt="a").model == "first"
    assert list(folder.parent.glob("downloads/*/snapshots/*/model.safetensors"))
    assert not list(folder.parent.glob("home/**/config.json"))
    assert mesh.client.detokenize(mesh.client.tokenize(chats.QUESTION)).startswith("dry")
    assert len(mesh.client.generate("a", greedy(1900)).token_ids) == 1500
    assert len(mesh.client.generate("a", greedy(1, logprobs=300)).logprobs[0].top) == 300

    edit_config(edited := shutil.copytree(folder, tmp_path / "edited"), rope_parameters=ROPE)
    reply = mesh.client.generate(prompt := list(range(3, 60)), greedy(8, logprobs=5))
    assert_matches_transformers(edited, prompt, reply, tolerance=PROMISED)


def test_a_response_with_reasoning_and_calls_whole_and_streamed(mesh, client, sampling):
    options = {"tool_choice": "required", "parallel_tool_calls": True}
    ours = mesh.client.chat(
        [{"role": "system", "content": "Be brief."}, *chats.QUESTION],
        sampling,
        tools=chats.TOOLS,
        reasoning_effort="low",
        **options,
    )
    asked = {"model": "first", "instructions": "Be brief.", "input": "the weather", "store": True}
    asked |= {"tools": FUNCTIONS, "reasoning": {"effort": "low", "summary": "auto"}, **options}
    whole = client.responses.create(**asked, extra_body=sampling)
    Response.model_validate(whole.to_dict())
    with client.responses.stream(**asked, extra_body=sampling) as stream:
        deltas = [event.delta for event in stream if event.type.endswith(".delta")]
        streamed = stream.get_final_response()

    calls = [(call.name, call.arguments) for call in ours.tool_calls]
    assert "".join(deltas) == ours.reasoning + "".join(text for _, text in calls)
    for response in (whole, streamed):
        thought, *found = response.output
        assert ours.reasoning and thought.content[0].text == ours.reasoning
        assert calls and [(call.name, call.arguments) for call in found] == calls
        assert (response.status, response.store) == ("completed", False)
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens) == (
            ours.usage.prompt_tokens,
            len(ours.token_ids),
        )
        assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens

    # The next turn has the same prompt as a chat with these results.
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        for call in whole.output[1:]
    ]
    turns = [
        {"role": "tool", "tool_call_id": one["call_id"], "content": "sunny"} for one in results
    ]
    chat = mesh.client.chat([*chats.QUESTION, ours.message, *turns], greedy(9), tools=chats.TOOLS)
    later = client.responses.create(
        model="first",
        input=[*chats.QUESTION, *whole.output, *results],
        tools=FUNCTIONS,
        max_output_tokens=9,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    assert (later.output_text, later.usage.input_tokens) == (chat.text, chat.usage.prompt_tokens)
    assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_every_event_of_a_response_is_as_openai_describes_it(client, sampling):
    asked = {
        "model": "first",
        "input": "a",
        "reasoning": {"effort": "high"},
        "extra_body": sampling,
    }
    with client.responses.stream(**asked, text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    text = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 12}}}
    events = list(client.responses.create(**asked, text=text, stream=True))
    for number, event in enumerate(events):
        assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert event.sequence_number == number
    kinds = [event.type.removeprefix("response.") for event in events if "delta" not in event.type]
    item = "output_item.added content_part.added {}.done content_part.done output_item.done"
    expected = f"created in_progress {item.format('reasoning_text')} {item.format('output_text')}"
    assert (kinds, events[-1].response.output_text) == ([*expected.split(), "completed"], "12")


@pytest.mark.parametrize(
    ("more", "field", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send all earlier items"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type", "keep no items"),
        ({"input": [{"content": "a"}]}, "input[0].role", "needs a role"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "Only function tools"),
        ({"background": True}, "background", "Use `stream`"),
        ({"input": "a " * CONTEXT}, "input", "maximum context length is 2000"),
    ],
)
def test_what_a_response_cannot_do_is_refused_with_the_cure(client, more, field, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.responses.create(**{"model": "first", "input": "a"} | more, stream=True)
    assert refusal.value.param == field


def test_a_message_with_thinking_and_a_call_whole_and_streamed(mesh, claude, sampling):
    choice = {"function": {"name": "weather"}}
    system = {"role": "system", "content": "Be brief."}
    options = {"tools": chats.TOOLS[:1], "reasoning_effort": "low"}
    ours = mesh.client.chat([system, *chats.QUESTION], sampling, tool_choice=choice, **options)
    blocks = [{"type": "text", "text": x} for x in ("x-anthropic-billing-header: 1", "Be brief.")]
    about = {"model": "first", "system": blocks, "tools": CLIENT_TOOLS}
    about["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    asked = about | {"messages": chats.QUESTION, "max_tokens": 32_000, "extra_body": sampling}
    asked["tool_choice"] = {"type": "tool", "name": "weather"}
    whole = claude.messages.create(**asked)
    anthropic.types.Message.model_validate(whole.to_dict())
    with claude.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()

    for message in (whole, streamed):
        (thought, call), usage = message.content, message.usage
        assert ours.reasoning and (thought.thinking, bool(thought.signature)) == (
            ours.reasoning,
            True,
        )
        assert (call.name, call.input) == ("weather", json.loads(ours.tool_calls[0].arguments))
        assert (message.stop_reason, usage.output_tokens) == ("tool_use", len(ours.token_ids))
        assert usage.cache_read_input_tokens > 0
        assert usage.input_tokens + usage.cache_read_input_tokens == ours.usage.prompt_tokens

    id = whole.content[1].id
    result = {"type": "tool_result", "tool_use_id": id, "content": "sunny"}
    later = [{"role": "assistant", "content": whole.content}]
    later.append({"role": "user", "content": [result, {"type": "text", "text": "So?"}]})
    turns = [ours.message, {"role": "tool", "tool_call_id": id, "content": "sunny"}]
    turns.append({"role": "user", "content": "So?"})
    count = claude.messages.count_tokens(**about, messages=[*chats.QUESTION, *later]).input_tokens
    assert count == len(mesh.client.tokenize([system, *chats.QUESTION, *turns], **options))


def test_how_a_message_ends(mesh, claude):
    def ask(messages=chats.QUESTION, **more):
        more["extra_body"] = {"temperature": 0, "ignore_eos": True}
        return claude.messages.create(
            **{"model": "first", "max_tokens": 30} | more, messages=messages
        )

    text = mesh.client.chat(chats.QUESTION, greedy(30), reasoning_effort="none").text
    assert [(one.type, one.text) for one in ask().content] == [("text", text)]
    stopped = ask(stop_sequences=[stop := text[9:12]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert ask().stop_reason == "max_tokens"
    long = [{"role": "user", "content": "q" * 1900}]
    assert ask(long, max_tokens=500).stop_reason == "model_context_window_exceeded"
    begun = [*chats.QUESTION, {"role": "assistant", "content": "it is"}]
    expected = mesh.client.chat(begun, greedy(30), continue_final_message=True).text
    assert ask(begun).content[0].text == expected
    parsed = claude.messages.parse(
        model="first", max_tokens=500, messages=chats.QUESTION, output_format=Verdict
    )
    assert isinstance(parsed.parsed_output, Verdict)


def test_errors_have_anthropics_shapes(claude):
    def refusal(kind, client=claude, **more):
        with pytest.raises(kind) as raised:
            asked = {"model": "first", "max_tokens": 5, "messages": chats.QUESTION} | more
            client.messages.create(**asked)
        assert raised.value.body["type"] == "error"
        return "{type}: {message}".format(**raised.value.body["error"])

    stranger = claude.with_options(api_key="wrong")
    assert refusal(anthropic.AuthenticationError, stranger).startswith("authentication_error")
    assert refusal(anthropic.NotFoundError, model="none").startswith("not_found_error")
    server_tool = [{"type": "web_search_20250305", "name": "web_search"}]
    assert "tools[0].type: Only tools" in refusal(anthropic.BadRequestError, tools=server_tool)
    long = [{"role": "user", "content": "q" * CONTEXT}]
    assert "prompt is too long: 20" in refusal(anthropic.BadRequestError, messages=long)


def test_an_error_in_the_middle_of_a_stream_reaches_both_clients(client, claude):
    slow = {"structured_outputs": {"regex": "[xy]{80}(((a{1000}){1000}){1000}){1000}"}}
    asked = {"model": "first", "stream": True, "extra_body": slow}
    for error, stream in [
        (
            openai.APIError,
            client.responses.create(**asked, input="a", reasoning={"effort": "none"}),
        ),
        (
            anthropic.APIError,
            claude.messages.create(**asked, messages=chats.QUESTION, max_tokens=99),
        ),
    ]:
        with pytest.raises(error, match="cannot go on"):
            list(stream)
