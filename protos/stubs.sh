#!/bin/sh
# Usage: stubs.sh write|check TOOLS_FOLDER
# Writes the Python stubs of every .proto file, or checks that the committed ones are current.
set -eu
source=$(dirname "$0")
output=$source
if [ "$1" = check ]; then
  output=$(mktemp -d)
  trap 'rm -r "$output"' EXIT
fi
"$2/python" -m grpc_tools.protoc -I "$source" \
  --plugin="$2/protoc-gen-mypy" --plugin="$2/protoc-gen-mypy_grpc" \
  --python_out="$output" --grpc_python_out="$output" \
  --mypy_out="quiet:$output" --mypy_grpc_out="quiet:$output" \
  "$source"/shardmesh_protos/v1/*.proto
if ! diff -r -x '*.proto' -x '__*' "$source/shardmesh_protos/v1" "$output/shardmesh_protos/v1"; then
  echo "The committed stubs are out of date. Run: make protos" >&2
  exit 1
fi
