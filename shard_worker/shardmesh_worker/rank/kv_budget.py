"""How many KV blocks a rank can hold, once its weights are loaded."""

import torch

from shardmesh_common.errors import OperatorError
from shardmesh_models.sharding import BLOCK_TOKENS, Shard, blocks_for
from shardmesh_protos.v1.membership_pb2 import RankSettings
from shardmesh_worker.resources import available_memory

_DEFAULT_CPU_BYTES = 4 * 2**30
_GPU_ACTIVATION_BYTES = 2 * 2**30
_MIB = 2**20


def kv_blocks(shard: Shard, settings: RankSettings, device: torch.device, sharers: int) -> int:
    needed = blocks_for(settings.min_kv_tokens) * shard.kv_block_bytes
    if device.type == "cpu":
        free = available_memory()
        default = min(max(_DEFAULT_CPU_BYTES, needed), free // (2 * sharers))
    else:
        free, total = torch.cuda.mem_get_info(device)
        default = free - int(total * (1 - settings.gpu_memory_utilization)) - _GPU_ACTIVATION_BYTES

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
        raise OperatorError(
            f"out-of-memory: a request of {settings.min_kv_tokens} tokens needs "
            f"{needed / _MIB:.1f} MiB of KV cache, and a rank has {budget / _MIB:.1f} MiB. "
            f"Raise --kv-cache-memory{shorter}."
        )
    return blocks
