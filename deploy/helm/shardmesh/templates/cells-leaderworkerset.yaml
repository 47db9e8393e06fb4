{{- if eq .Values.worker.kind "LeaderWorkerSet" }}
{{- $layout := include "shardmesh.layout" . | fromYaml }}
# A replica is a whole cell, so a group never has ranks in two replicas.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "shardmesh.metadata" (list "-cell" . "worker") | nindent 2 }}
  {{- with .Values.worker.exclusiveTopology }}
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: {{ quote . }}
  {{- end }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.cells }}
  {{- end }}
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int $layout.pods }}
    # The scheduler forms a group again by itself, sooner than new pods would.
    restartPolicy: None
    {{- range $template := list "leaderTemplate" "workerTemplate" }}
    {{ $template }}:
      metadata:
        labels:
          {{- include "shardmesh.selector" (list $ "worker") | nindent 10 }}
        annotations: {{ toJson $.Values.worker.podAnnotations }}
      spec:
        {{- include "shardmesh.pod" (list $ "worker") | nindent 8 }}
        containers:
          {{- if eq $template "leaderTemplate" }}
          - {{- include "shardmesh.schedulerContainer" $ | nindent 12 }}
          {{- end }}
          - {{- include "shardmesh.workerContainer" (list $ "$(LWS_LEADER_ADDRESS)") | nindent 12 }}
    {{- end }}
---
# Routers take each address of this name for a cell, and ask it themselves whether it serves.
apiVersion: v1
kind: Service
metadata:
  {{- include "shardmesh.metadata" (list "-schedulers" . "scheduler") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shardmesh.selector" (list . "worker") | nindent 4 }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: mesh, port: 50052, targetPort: mesh, appProtocol: tcp}
    - {name: cell-metrics, port: 9464, targetPort: cell-metrics}
{{- end }}
