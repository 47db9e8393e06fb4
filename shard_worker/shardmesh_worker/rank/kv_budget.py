"""How many KV blocks a rank can hold, once its weights are loaded."""

from typing import NamedTuple

from shardmesh_common.errors import OperatorError
from shardmesh_models.sharding import BLOCK_TOKENS, Shard, blocks_for
from shardmesh_protos.v1.membership_pb2 import RankSettings
from shardmesh_worker.resources import available_memory

_DEFAULT_CPU_BYTES = 4 * 2**30
_MIB = 2**20


class GpuRoom(NamedTuple):
    """Bytes that are left once the weights and the largest step have theirs."""

    free: int  # on the card
    allowed: int  # of those, within --gpu-memory-utilization


def kv_blocks(shard: Shard, settings: RankSettings, gpu: GpuRoom | None, sharers: int) -> int:
    needed = blocks_for(settings.min_kv_tokens) * shard.kv_block_bytes
    if gpu is None:
        free = available_memory()
        default = min(max(_DEFAULT_CPU_BYTES, needed), free // (2 * sharers))
    else:
        free, default = gpu

    if not settings.HasField("kv_cache_bytes"):
        budget = min(max(0, default), blocks_for(settings.max_kv_tokens) * shard.kv_block_bytes)
    elif (budget := settings.kv_cache_bytes) > free:
        raise OperatorError(
            f"out-of-memory: --kv-cache-memory asks for {budget // _MIB} MiB a rank, "
            f"and {free // _MIB} MiB are free beside the weights. Ask for less."
        )
    blocks = budget // shard.kv_block_bytes
    if budget < needed:
        shorter = f", or use --max-model-len {blocks * BLOCK_TOKENS}" if blocks else ""
        is_share = gpu is not None and not settings.HasField("kv_cache_bytes")
        raise OperatorError(
            f"out-of-memory: a request of {settings.min_kv_tokens} tokens needs "
            f"{needed / _MIB:.1f} MiB of KV cache, and a rank has {budget / _MIB:.1f} MiB. "
            f"Raise --{'gpu-memory-utilization' if is_share else 'kv-cache-memory'}{shorter}."
        )
    return blocks
