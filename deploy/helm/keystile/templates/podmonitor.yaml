{{- if .Values.podMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.adminFrom) }}
{{- fail "podMonitor needs Prometheus in networkPolicy.adminFrom: it could not otherwise reach the metrics" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "keystile.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "keystile.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "keystile.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      interval: {{ quote .Values.podMonitor.interval }}
      {{- if .Values.adminTls.secretName }}
      scheme: https
      tlsConfig: {{- toYaml .Values.podMonitor.tlsConfig | nindent 8 }}
      {{- end }}
{{- end }}
