"""The `shardmesh` command."""

import os

# Before gRPC loads. Its own notices only repeat, cryptically, what the services log.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
