apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus # the dashboard names it by this
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s # its scrape interval, from which Grafana works out rates
