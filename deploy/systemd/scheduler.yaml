# The flags of `shardmesh scheduler`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tensor-parallel-size: 2
listen: 0.0.0.0:50052
metrics-listen: 0.0.0.0:9464
