"""The `shardmesh` command."""

import os

# Before gRPC loads. Its own notices only repeat, cryptically, what the services log.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# gRPC's own resolver waits for DNS even when /etc/hosts has the name, and DNS may be dead.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
