{{- if .Values.networkPolicy.enabled }}
{{- $agents := .Values.networkPolicy.agents }}
{{- $namespaces := $agents.namespaces | default (list .Release.Namespace) }}
{{- if and (has .Release.Namespace $namespaces) (not $agents.podLabels) }}
{{- fail "say which pods are agents, and so get no way out but the gateway: set networkPolicy.agents.namespaces to other namespaces than the release's, or set networkPolicy.agents.podLabels" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "keystile.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "keystile.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 3128 }]
      from:
        - namespaceSelector:
            matchExpressions:
              - { key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }} }
          podSelector:
            matchLabels: {{ toJson $agents.podLabels }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{ port: 9901 }]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- range $namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "keystile.name" $ }}-agents
  namespace: {{ quote . }}
  labels: {{- include "keystile.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $agents.podLabels }}
  # Ingress too, since an answer to a caller is also a way out.
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{ port: 3128 }]
      to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
          podSelector:
            matchLabels: {{- include "keystile.selector" $ | nindent 14 }}
    {{- if $agents.allowDns }}
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
      to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
          podSelector:
            matchLabels: { k8s-app: kube-dns }
    {{- end }}
{{- end }}
{{- end }}
