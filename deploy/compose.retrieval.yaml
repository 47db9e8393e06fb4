# One router for a chat model with two adapters, an embedder and a reranker. Each model has a cell:
# a scheduler and a worker. docs/retrieval.md is the guide. In this folder, run
# `docker compose -f compose.retrieval.yaml up`.
name: shardmesh-retrieval

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args: [BUILD_BASE, RUNTIME_BASE, PIP_INDEX_URL, PIP_TRUSTED_HOST, TORCH_CPU_INDEX_URL]

x-slim: &slim
  build:
    <<: *build
    target: slim
  init: true
  stop_grace_period: 30s # above the --drain-timeout of 20 s
  environment:
    # No scheduler's port is published. If you publish one, set a secret of your own.
    SHARDMESH_MESH_TOKEN: ${SHARDMESH_MESH_TOKEN:-for-this-machine-only}
    HF_TOKEN: ${HF_TOKEN:-}
    HF_ENDPOINT: # passed on only if set, since an empty one is not the default
  volumes: [cache:/cache]

x-worker: &worker
  <<: *slim
  build:
    <<: *build
    target: cpu

services:
  chat:
    <<: *slim
    command:
      - scheduler
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --served-model-name=chat
      - --lora-modules=brief=/adapters/brief,formal=/adapters/formal
      - --allowed-lora-sources=/adapters
      - --listen=0.0.0.0:50052
    # Only the scheduler reads adapters. examples/train_adapters.py writes these two.
    volumes: [cache:/cache, "${ADAPTERS:-../build/adapters}:/adapters:ro"]

  embedder:
    <<: *slim
    command:
      - scheduler
      - ${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}
      - --served-model-name=embedder
      - --listen=0.0.0.0:50052

  reranker:
    <<: *slim
    command:
      - scheduler
      - ${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}
      - --served-model-name=reranker
      - --listen=0.0.0.0:50052

  chat-worker:
    <<: *worker
    command: [worker, --scheduler=chat:50052]

  embedder-worker:
    <<: *worker
    command: [worker, --scheduler=embedder:50052]

  reranker-worker:
    <<: *worker
    command: [worker, --scheduler=reranker:50052]

  router:
    <<: *slim
    command:
      - router
      - --host=0.0.0.0
      - --scheduler=chat:50052
      - --scheduler=embedder:50052
      - --scheduler=reranker:50052
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051

volumes:
  cache:
