{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardmesh.metadata" (list "" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardmesh.selector" (list $) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "shardmesh.selector" (list $) | nindent 14 }}
      ports: [{port: 50052}]
    - from: {{ toJson .monitoring }}
      ports: [{port: 9464}, {port: 9465}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardmesh.metadata" (list "-router" $ "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardmesh.selector" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .clients }}
      ports: [{port: 8000}, {port: 50051}]
---
# Ranks listen on ports that the kernel chooses.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardmesh.metadata" (list "-workers" $ "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardmesh.selector" (list $ "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "shardmesh.selector" (list $ "worker") | nindent 14 }}
{{- end }}
{{- end }}
