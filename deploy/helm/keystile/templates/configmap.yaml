apiVersion: v1
kind: ConfigMap
metadata: {{- include "keystile.metadata" . | nindent 2 }}
{{- $policy := required "policy is required: pass --set-file policy=keystile.yaml" .Values.policy }}
data: {{- merge (dict "keystile.yaml" $policy) .Values.files | toYaml | nindent 2 }}
