// Compiled once per instruction set, with SHARDMESH_ISA naming the result.
#include "attention/attention.h"
#include "attention/indexer.h"
#include "attention/latent.h"
#include "moe.h"
#include "norm.h"
#include "recurrence.h"
#include "sample.h"

#define SHARDMESH_QUOTE(name) #name
#define SHARDMESH_NAME(name) SHARDMESH_QUOTE(name)

namespace shardmesh::isa {

extern const KernelSet SHARDMESH_ISA = {
    SHARDMESH_NAME(SHARDMESH_ISA), kLanes, kMayHaveVnni, pack, matmul, shrink, matmul_per_head,
    lookup, route, expert_neurons, expert_results, sum_results, add_norm, norm_heads, attend,
    attend_latents, select_tokens, recur, sample};

}  // namespace shardmesh::isa
