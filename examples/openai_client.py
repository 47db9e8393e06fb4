"""Stream from a running mesh with OpenAI's client: python openai_client.py [BASE_URL]"""

import os
import sys

from openai import OpenAI

client = OpenAI(
    base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1",
    api_key=os.environ.get("SHARDMESH_API_KEY", "unused"),
)
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sea salty?"}],
    max_completion_tokens=64,
    stream=True,
    stream_options={"include_usage": True},
):
    if chunk.usage:
        print(f"\n({chunk.usage.completion_tokens} tokens)")
    else:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
