# Several hosts on one machine: two workers form one group across the container network.
# In this folder, run `docker compose up`. MODEL and HF_TOKEN choose another model.
name: shardmesh

x-service: &service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  environment:
    # The scheduler's port is not published. If you publish it, set a secret of your own.
    SHARDMESH_MESH_TOKEN: ${SHARDMESH_MESH_TOKEN:-for-this-machine-only}
    SHARDMESH_SCHEDULER: scheduler:50052
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
    HF_TOKEN: ${HF_TOKEN:-}

x-checked: &checked
  interval: 10s
  timeout: 10s
  start_period: 10m # for the first download

x-worker: &worker
  <<: *service
  command: [worker]
  volumes: [cache:/cache]
  healthcheck:
    <<: *checked
    test:
      - CMD-SHELL
      - shardmesh status | grep -q "^Worker on $$(hostname):.* running"

services:
  scheduler:
    <<: *service
    hostname: scheduler
    command:
      - scheduler
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --tensor-parallel-size=2
      - --listen=0.0.0.0:50052
    volumes: [cache:/cache]
    healthcheck:
      <<: *checked
      test: [CMD, shardmesh, status]

  worker-1:
    <<: *worker
    hostname: worker-1

  worker-2:
    <<: *worker
    hostname: worker-2

  router:
    <<: *service
    hostname: router
    command: [router, --host=0.0.0.0]
    ports:
      - 127.0.0.1:8000:8000 # the OpenAI API
      - 127.0.0.1:50051:50051 # gRPC
    healthcheck:
      <<: *checked
      test:
        - CMD
        - python
        - -c
        - |
          import http.client
          router = http.client.HTTPConnection("127.0.0.1", 8000)
          router.request("GET", "/health")
          raise SystemExit(router.getresponse().status != 200)

  jaeger:
    image: jaegertracing/jaeger:2.11.0
    hostname: jaeger
    ports:
      - 127.0.0.1:16686:16686 # its web page

volumes:
  cache:
