"""The `shardmesh` command."""
