{{- if not .Values.secrets.meshToken }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-mesh" (include "shardmesh.name" .)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "shardmesh.metadata" (list "-mesh" .) | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 43 | b64enc) $kept | quote }}
{{- end }}
