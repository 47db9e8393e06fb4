"""Other engines, each in a process of its own. Their environment need not have Shardmesh."""
