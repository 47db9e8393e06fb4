"""What a rank needs of its device's memory, and how much of the rest becomes KV cache."""

from shardmesh_models.sharding import BLOCK_TOKENS, Shard, blocks_for

_DEFAULT_CPU_KV_BYTES = 4 * 2**30
_GPU_RUNTIME_BYTES = 2**30  # CUDA's context, NCCL's buffers and the graphs


def weight_values(shard: Shard) -> int:
    model, heads = shard.model, shard.heads
    queries, kvs = (len(heads.columns(part)) for part in (heads.queries, heads.kvs))
    layer = model.hidden_size * (2 * queries + 2 * kvs + 3 * len(shard.mlp) + 2)
    summed_bias = model.hidden_size if shard.rank == 0 else 0
    layer += model.attention_bias * (queries + 2 * kvs + summed_bias)
    layer += model.mlp_bias * (2 * len(shard.mlp) + summed_bias)
    tables = (1 if model.tied_embeddings else 2) * len(shard.vocabulary)
    return model.layers * layer + (tables + 1) * model.hidden_size


def gpu_working_bytes(shard: Shard, step_tokens: int, sequences: int, value_bytes: int) -> int:
    """An estimate of the largest step. A rank measures the real one when it starts."""
    model = shard.model
    activations = step_tokens * (6 * model.hidden_size + 3 * len(shard.mlp)) * value_bytes
    logits = sequences * model.vocab_size * 4 * 3
    return _GPU_RUNTIME_BYTES + activations + logits


def kv_bytes(shard: Shard, tokens: int) -> int:
    return blocks_for(tokens) * shard.kv_block_bytes


def kv_tokens(shard: Shard, budget: int) -> int:
    return max(0, budget) // shard.kv_block_bytes * BLOCK_TOKENS


def default_cpu_kv_bytes(free: int, sharers: int, needed: int) -> int:
    """Half of the memory stays free, since a host has other work to do."""
    return min(max(_DEFAULT_CPU_KV_BYTES, needed), free // (2 * sharers))
