"""What a rank keeps of a request. All of it can be rebuilt from the token ids."""

import hashlib
import struct
from array import array

from shardmesh_common.tracing import start_span
from shardmesh_protos.v1.membership_pb2 import Admission
from shardmesh_worker.backends.interface import Draw, Penalties


class Sequence:
    def __init__(self, admission: Admission, rank: int) -> None:
        sampling = admission.sampling
        self.tokens = array("q", admission.token_ids)
        self.prompt_length = admission.prompt_length
        self.penalties = Penalties(
            sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        )
        # How many to report beside each token. None: no log-probabilities at all.
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else None
        self.blocks = array("i")
        self.span = start_span("compute", admission.trace_context, {"shardmesh.rank": rank})
        self._shaping = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._noise_source = sampling.seed, sampling.choice

    def draw(self, position: int) -> Draw:
        source = struct.pack("<qII", *self._noise_source, position)
        key = int.from_bytes(hashlib.blake2b(source, digest_size=8).digest())
        return Draw(*self._shaping, key)
