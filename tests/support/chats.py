"""Tools, and small chat templates that write calls as each family of models does."""

import json

import jsonschema

from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_router.api.whole_answers import WholeAnswer
from shardmesh_router.processing.model import Model

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 2]}},
    "$defs": {"city": {"enum": ["Zürich", 'a "}" b', "日本"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": WEATHER, "time": {"const": {}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time", "description": "The time of day."}},
]
QUESTION = [{"role": "user", "content": "the weather"}]
THINKING = (
    "{% if enable_thinking %}<think>\n\n{% elif enable_thinking is defined %}<think></think>\n\n"
    "{% endif %}"
)


def template(call, before="", between="", after="", opening="", check=""):
    """`call` can use `name`, `arguments` and `one`. `check` runs for each `message`."""
    before, between, after = (
        f"{{{{ {json.dumps(x, ensure_ascii=False)} }}}}" for x in (before, between, after)
    )
    return (
        "{{ bos_token or '' }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        f"{{% for message in messages %}}{check}"
        "{{ message.role }}{{ message.tool_call_id }}:{{ message.content }}"
        f"{{% if message.tool_calls %}}{before}{{% for one in message.tool_calls %}}"
        "{% set name, arguments = one.function.name, one.function.arguments %}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{after}{{% endif %}}"
        "{{ '\\n' }}{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant:{opening}{{% endif %}}"
    )


def _pairs(pair, comma=""):
    text = "{% set text = value if value is string else value | tojson %}"
    comma = f"{{{{ '' if loop.last else '{comma}' }}}}"
    return "{% for key, value in arguments | items %}" + text + pair + comma + "{% endfor %}"


_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
HERMES = f"<tool_call>\n{_OBJECT}\n</tool_call>"
_QWEN = _pairs("<parameter={{ key }}>\n{{ text }}\n</parameter>\n")
_SEED = _pairs("<parameter={{ key }}>{{ value }}</parameter>\n")
_GLM = "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ text }}</arg_value>\n"
_DSML = '<｜DSML｜invoke name="{{ name }}">\n{}</｜DSML｜invoke>\n'.replace(
    "{}",
    _pairs(
        '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">{{ text }}'
        "</｜DSML｜parameter>\n"
    ),
)
_MINIMAX = _pairs('<parameter name="{{ key }}">{{ text }}</parameter>\n')
_GEMMA = _pairs("""{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else text }}""", ",")
PYTHON = "{{ name }}(" + _pairs("{{ key }}={{ value | pprint }}", ", ") + ")"
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
# By a name of the format's parser, and its place among that name's formats.
TEMPLATES = {
    ("hermes", 0): template(HERMES, between="\n"),
    ("llama3_json", 0): template(_OBJECT.replace('"arguments"', '"parameters"'), between="; "),
    ("mistral", 0): template(_OBJECT, "[TOOL_CALLS][", ", ", "]"),
    ("mistral", 1): template(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ one.id }}[ARGS]{{ arguments | tojson }}"
    ),
    ("qwen3_coder", 0): template(
        "<tool_call>\n<function={{ name }}>\n" + _QWEN + "</function>\n</tool_call>", between="\n"
    ),
    ("seed_oss", 0): template(
        "<seed:tool_call>\n<function={{ name }}>\n" + _SEED + "</function>\n</seed:tool_call>"
    ),
    ("glm45", 0): template("<tool_call>{{ name }}\n" + _pairs(_GLM) + "</tool_call>"),
    ("glm45", 1): template(
        "<tool_call>{{ name }}" + _pairs(_GLM.replace("\n", "")) + "</tool_call>"
    ),
    ("deepseek_v3", 0): template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n{{ arguments | tojson }}\n"
        "```<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    ("deepseek_v31", 0): template(
        "{{ '<｜tool▁call▁begin｜>' + name + '<｜tool▁sep｜>' + arguments }}<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    ("deepseek_v32", 0): template(
        _DSML, "<｜DSML｜function_calls>\n", after="</｜DSML｜function_calls>"
    ),
    ("deepseek_v4", 0): template(_DSML, "<｜DSML｜tool_calls>\n", after="</｜DSML｜tool_calls>"),
    ("kimi_k2", 0): template(
        "<|tool_call_begin|>{{ one.id }}<|tool_call_argument_begin|>{{ arguments | tojson }}"
        "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    ("openai", 0): template(
        "{% if loop.first %} to=functions.{{ name }}<|channel|>commentary json<|message|>"
        "{{ arguments | tojson }}<|call|>{% endif %}{# <|channel|>analysis<|message|> #}"
    ),
    ("gemma4", 0): template("<|tool_call>call:{{ name }}{{ '{' }}" + _GEMMA + "}<tool_call|>"),
    ("cohere_command3", 0): template(
        '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ name }}", '
        '"parameters": {{ arguments | tojson }}}',
        *("<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>"),
    ),
    ("cohere_command3", 1): template(
        '{"tool_name": "{{ name }}", "parameters": {{ arguments | tojson(indent=4) }}}',
        *("\nAction:\n```json\n[\n", ",\n", "\n]```"),
    ),
    ("minimax_m2", 0): template(
        '<invoke name="{{ name }}">\n' + _MINIMAX + "</invoke>\n",
        "<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    ("minimax", 0): template(_OBJECT + "\n", "<tool_calls>\n", after="</tool_calls>"),
    ("pythonic", 0): template(PYTHON, "[", ", ", "]"),
    ("lfm2", 0): template(PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
}


def model_with(source, tokenizer, folder, **card):
    tokenizer.save_pretrained(folder)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    card = {"tool_call_parser": "auto", "reasoning_parser": "auto", "files": files} | card
    return Model(ModelCard(vocab_size=len(tokenizer), chat_template=source, **card))


def joined(pieces):
    whole = WholeAnswer(pieces[0])
    for piece in pieces:
        whole.add(piece)
    return whole.joined()


def assert_valid_call(name, arguments):
    jsonschema.validate(json.loads(arguments), SCHEMAS[name])
