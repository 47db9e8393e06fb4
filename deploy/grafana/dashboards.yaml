apiVersion: 1
providers:
  - name: Shardmesh
    type: file
    options:
      path: /etc/grafana/dashboards
