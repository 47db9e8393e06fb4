#!/bin/sh
# Usage: generate.sh PYTHON OUTPUT_FOLDER. Writes the Python stubs of every .proto file.
set -eu
tools=$(dirname "$1")
source=$(dirname "$0")
"$1" -m grpc_tools.protoc -I "$source" \
  --plugin="$tools/protoc-gen-mypy" --plugin="$tools/protoc-gen-mypy_grpc" \
  --python_out="$2" --grpc_python_out="$2" --mypy_out="quiet:$2" --mypy_grpc_out="quiet:$2" \
  "$source"/shardmesh_protos/v1/*.proto
