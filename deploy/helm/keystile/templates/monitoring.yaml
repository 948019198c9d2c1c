{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "keystile.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.prometheusRule.labels (include "keystile.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keystile.name" . }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.grafanaDashboard.labels (include "keystile.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  keystile.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
