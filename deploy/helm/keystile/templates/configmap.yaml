apiVersion: v1
kind: ConfigMap
metadata: {{- include "keystile.metadata" . | nindent 2 }}
data: {{- include "keystile.policyFiles" . | nindent 2 }}
{{- with .Values.teams }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keystile.name" $ }}-teams
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "keystile.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
