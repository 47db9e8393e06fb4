"""Get a pydantic object from a running mesh: python structured_output.py [HOST:GRPC_PORT]"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from shardmesh import Client, SamplingParams, StructuredOutputsParams


class Review(BaseModel, extra="forbid"):
    product: str = Field(max_length=30)
    mood: Literal["pleased", "angry"]


question = "Which product is this about, and in what mood? 'The kettle broke in a day!'"
params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(json=Review))
with Client(*sys.argv[1:]) as client:
    reply = client.chat([{"role": "user", "content": question}], params, timeout=60)
print(repr(Review.model_validate_json(reply.text)))
