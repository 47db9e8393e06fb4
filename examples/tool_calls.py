"""Have the model call a function, and hand it the result: python tool_calls.py [HOST:GRPC_PORT]"""

import sys

from shardmesh import Client, SamplingParams

WEATHER = {
    "name": "get_weather",
    "description": "Today's weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 30}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
tools = [{"type": "function", "function": WEATHER}]
messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]

with Client(*sys.argv[1:]) as client:
    # A small model seldom calls by itself. With a capable one, leave tool_choice out.
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    reply = client.chat(messages, SamplingParams(temperature=0), timeout=60, **options)
    messages.append(reply.message)
    for call in reply.tool_calls:
        print(f"{call.name}({call.arguments})")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"})
    params = SamplingParams(temperature=0, max_tokens=40)
    print(client.chat(messages, params, timeout=60).text)
