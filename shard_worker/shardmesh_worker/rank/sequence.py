"""What a rank keeps of a request. All of it can be rebuilt from the token ids."""

from array import array

from shardmesh_common.tracing import start_span
from shardmesh_protos.v1.membership_pb2 import Admission
from shardmesh_protos.v1.tokens_pb2 import Sampling


class Sequence:
    def __init__(self, admission: Admission, rank: int) -> None:
        self.tokens = array("q", admission.token_ids)
        self.prompt_length = admission.prompt_length
        self.sampling = Sampling()
        self.sampling.CopyFrom(admission.sampling)  # a view would keep the whole step alive
        self.blocks: list[int] = []
        self.span = start_span("compute", admission.trace_context, {"shardmesh.rank": rank})
