"""What the router learns about a chat template, and the histories that it then gives to it."""

import pytest

from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Piece
from shardmesh_router.processing.chat.formats import HERMES, TOOL_CALL_PARSERS
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.chat.parsing.markup_parser import MarkupParser
from shardmesh_router.validation import validate
from tests.support import chats
from tests.support.checkpoints import byte_level_tokenizer

OWN_PROMPT = "You have these functions:"
PLAIN = "{% for m in messages %}CHECK{{ m.role }}:{{ m.content }}|{% endfor %}"
NO_SYSTEM = "{{ raise_exception('no system') if m.role == 'system' else '' }}"
ALTERNATES = (
    "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) else '' }}"
)


def calling(*arguments):
    calls = [
        {"id": f"call_{number}", "function": {"name": "time", "arguments": one}}
        for number, one in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {call['id'][-1]}"}
        for call in calls
    ]
    return [*chats.QUESTION, {"role": "assistant", "tool_calls": calls}, *results]


@pytest.fixture
def render(tmp_path):
    def render(source, messages, *, tokens=(), card=None, **chat):
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(list(tokens))
        model = chats.model_with(source, tokenizer, tmp_path, **card or {})
        return model.template(validate(Chat, {"messages": messages, "tools": chats.TOOLS} | chat))

    return render


@pytest.mark.parametrize("family", chats.TEMPLATES, ids=str)
@pytest.mark.parametrize("is_named", [False, True], ids=["auto", "named"])
def test_the_format_is_the_one_that_the_template_writes(render, family, is_named, caplog):
    """Its history has two calls, and arguments that are an object, cut off, blank and no JSON."""
    history = calling({"a": "first"}, '{"a": "second, cut', " ", "[oops")
    card = {"tool_call_parser": family[0]} if is_named else {}
    prompt, markup = render(chats.TEMPLATES[family], history, card=card)
    assert markup.calls == TOOL_CALL_PARSERS[family[0]][family[1]]
    assert all(word in prompt for word in ("first", "second, cut", "result 0", "result 3"))
    assert OWN_PROMPT not in prompt and not caplog.text


def test_a_template_for_one_call_at_a_time_gets_each_before_its_result(render):
    check = "{{ raise_exception('one only') if message.tool_calls | length > 1 else '' }}"
    history = calling({"a": 0}, {"a": 1})
    history[2:] = reversed(history[2:])
    prompt, _ = render(chats.template(chats.PYTHON, "[", after="]", check=check), history)
    assert prompt.splitlines()[2:] == [
        *("assistant:[time(a=0)]", "toolcall_0:result 0"),
        *("assistant:[time(a=1)]", "toolcall_1:result 1", "assistant:"),
    ]


def test_ids_take_the_form_that_the_model_knows(render):
    prompt, _ = render(chats.TEMPLATES["mistral", 1], calling({}))
    id = prompt.partition("[CALL_ID]")[2].partition("[")[0]
    assert len(id) == 9 and f"tool{id}:" in prompt
    prompt, _ = render(chats.TEMPLATES["kimi_k2", 0], calling({}) + calling({}))
    assert prompt.count("functions.time:0") == prompt.count("functions.time:1") == 2


@pytest.mark.parametrize("check", ["", NO_SYSTEM, NO_SYSTEM + ALTERNATES])
def test_the_routers_own_prompt_suits_a_template_without_tools(render, check, caplog):
    rules = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
    ]
    history = [*rules, *calling({"a": 1}, {}), {"role": "user", "content": "Thanks."}]
    prompt, markup = render(PLAIN.replace("CHECK", check), history)
    wanted = (
        "Be brief.",
        "Be kind.",
        "The time of day.",
        '"arguments": {"a": 1}',
        "result 1",
        "Thanks.",
    )
    assert all(part in prompt for part in wanted)
    assert markup.calls == HERMES and "uses its own tool prompt" in caplog.text


def test_a_template_that_drops_the_tools_keeps_its_format(render, caplog):
    source = chats.TEMPLATES["minimax_m2", 0].replace("if tools", "if messages[0].tools")
    prompt, markup = render(source, chats.QUESTION)
    assert OWN_PROMPT in prompt and '<invoke name="weather">' in prompt
    assert markup.calls == TOOL_CALL_PARSERS["minimax_m2"][0]
    assert "does not list the tools" in caplog.text


def test_an_unknown_format_is_not_taken_for_hermes(render, caplog):
    prompt, markup = render(chats.template("<run {{ name }} {{ arguments }}>"), calling({"a": 1}))
    assert OWN_PROMPT in prompt and "<run" not in prompt and "tools: " not in prompt
    assert markup.calls == HERMES and "writes no tool call that the router can read" in caplog.text


def test_a_template_that_writes_no_calls_may_have_other_signs_of_its_format(render):
    source = "{{ tools }}" + PLAIN.replace("CHECK", "")
    _, markup = render(source, chats.QUESTION, tokens=["<|tool_call_start|>"])
    assert markup.calls == TOOL_CALL_PARSERS["lfm2"][0]
    prompt, markup = render(f"Answer in <TOOLCALL> tags. {source}", calling({}))
    assert OWN_PROMPT not in prompt and '<TOOLCALL>[{"name": "time"' in prompt


def test_later_system_messages_are_not_lost(render):
    source = PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    messages = [*chats.QUESTION, {"role": "system", "content": "Hurry."}]
    assert render(source.replace("CHECK", ""), messages, tools=[])[0].endswith("user:Hurry.|")


def test_a_template_that_counts_on_descriptions_gets_them(render):
    described = (
        "{% for x in tools or () %}{% for y in x.function.parameters.properties.values() %}"
        "{{ '# ' + y.description }}{% endfor %}{% endfor %}"
    )
    assert render(described + chats.TEMPLATES["hermes", 0], chats.QUESTION)[0].startswith("# # ")


def test_variables_come_from_the_request_then_its_effort_then_the_operator(render):
    source, card = (
        "{{ enable_thinking }} {{ reasoning_effort }} {{ style }}",
        {"chat_template_kwargs": '{"enable_thinking": true, "style": "dry"}'},
    )

    def shown(**chat):
        return render(source, chats.QUESTION, card=card, tools=[], **chat)[0]

    assert shown() == "True  dry"
    assert shown(reasoning_effort="none") == "False none dry"
    assert (
        shown(reasoning_effort="none", chat_template_kwargs={"enable_thinking": 1}) == "1 none dry"
    )


def test_no_effort_is_not_passed_to_a_template_that_refuses_it(render):
    source = "{{ raise_exception('no') if reasoning_effort == 'none' else enable_thinking }}"
    assert render(source, chats.QUESTION, tools=[], reasoning_effort="none")[0] == "False"


def test_harmony_reasons_although_its_prompt_ends_as_its_reasoning_does(render):
    source = chats.TEMPLATES["openai", 0].replace("assistant:", "<|end|><|start|>assistant")
    prompt, markup = render(
        "{{ reasoning_effort }}" + source, chats.QUESTION, reasoning_effort="none"
    )
    answer = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    MarkupParser(markup).read(answer, piece := Piece(0), last=True)
    assert (prompt[:3], piece.reasoning, piece.text) == ("low", "a", "b")


def test_a_template_cannot_leave_its_sandbox(render):
    with pytest.raises(Invalid, match="unsafe"):
        render("{{ messages.__class__.__base__.__subclasses__() }}", chats.QUESTION)
