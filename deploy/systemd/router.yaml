# The flags of `shardmesh router`. Other hosts can reach it, so set SHARDMESH_API_KEY in `secrets`.
scheduler: node-a:50052
host: 0.0.0.0
