# The flags of `shardmesh worker`. It runs a rank on each GPU, or one on the CPU.
scheduler: node-a:50052
metrics-listen: 0.0.0.0:9465
