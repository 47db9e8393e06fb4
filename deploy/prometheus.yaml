# For the Compose file.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: shardmesh
    static_configs:
      - targets: ["router:8000", "scheduler:9464", "worker-1:9465", "worker-2:9465"]
