"""Tools, and chat templates that write calls and reasoning as three families of models do."""

import json

import jsonschema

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


def template(call, opening=""):
    return (
        "{{ bos_token or '' }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        "{% for message in messages %}{{ message.role }} {{ message.tool_call_id }}: "
        "{{ message.content }}{% for one in message.tool_calls %}"
        f"{call} {{{{ one.id }}}} {{{{ one.function | tojson }}}}"
        "{% endfor %}{{ '\\n' }}{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant: {opening}{{% endif %}}"
    )


THINKING = "{% if think %}<think>\n{% elif think is defined %}<think></think>\n{% endif %}"


def assert_valid_call(name, arguments):
    jsonschema.validate(json.loads(arguments), SCHEMAS[name])
