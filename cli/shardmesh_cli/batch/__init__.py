"""`shardmesh batch`: answers a file of requests."""
