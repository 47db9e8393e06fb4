# The same mesh on two NVIDIA GPUs. The host needs NVIDIA's container toolkit.
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
# One worker has both, since ranks in separate containers cannot use NVLink or shared memory.
services:
  worker-1:
    build:
      target: cuda
    image: shardmesh-worker-cuda # or an image that was built for CPUs would be taken for it
    command: [worker, --device=cuda, --metrics-listen=0.0.0.0:9465]
    shm_size: 2gb
    ulimits:
      memlock: -1 # NCCL pins its buffers
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 2
              capabilities: [gpu]

  worker-2:
    profiles: [unused]
