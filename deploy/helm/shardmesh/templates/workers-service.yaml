# For the StatefulSets and the ServiceMonitor. Ranks find each other through their scheduler.
apiVersion: v1
kind: Service
metadata:
  {{- include "shardmesh.metadata" (list "-workers" . "worker") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shardmesh.selector" (list . "worker") | nindent 4 }}
  ports:
    - {name: worker-metrics, port: 9465, targetPort: worker-metrics}
