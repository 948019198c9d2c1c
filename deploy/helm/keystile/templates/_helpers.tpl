{{- define "keystile.name" -}}
{{- if contains "keystile" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-keystile{{ end }}
{{- end }}

{{- define "keystile.selector" -}}
app.kubernetes.io/name: keystile
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "keystile.labels" -}}
{{ include "keystile.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "keystile.metadata" -}}
name: {{ include "keystile.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "keystile.labels" . | nindent 2 }}
{{- end }}

{{/* Not empty if the state folder is on a volume claim. */}}
{{- define "keystile.persistent" -}}
{{- if and .Values.persistence.enabled (not .Values.store.url) }}yes{{ end }}
{{- end }}

{{/* Combinations that would install, and then go wrong. */}}
{{- define "keystile.check" -}}
{{- $store := .Values.store }}
{{- if and (gt (int .Values.replicas) 1) (not (and $store.url .Values.ca.secretName)) }}
{{- fail "more than one replica needs store.url and ca.secretName: each would otherwise have its own sandboxes, limits and CA" }}
{{- end }}
{{- if not (or .Values.ca.secretName (include "keystile.persistent" .)) }}
{{- fail "with store.url or without persistence, set ca.secretName: each restart would otherwise make a new CA" }}
{{- end }}
{{- if and $store.url (not (regexMatch "^rediss?://" $store.url)) }}
{{- fail "store.url must start with redis:// or rediss://" }}
{{- end }}
{{- if regexMatch "://[^@]*:.*@" $store.url }}
{{- fail "store.url holds a password: put it in a Secret, and name that in store.passwordSecret" }}
{{- end }}
{{- if and $store.leaseKeySecret.name (not $store.url) }}
{{- fail "store.leaseKeySecret needs store.url" }}
{{- end }}
{{- if and $store.clientCert.secretName (not (hasPrefix "rediss://" $store.url)) }}
{{- fail "store.clientCert needs a store.url that starts with rediss://" }}
{{- end }}
{{- if and $store.passwordSecret.name (not $store.url) }}
{{- fail "store.passwordSecret needs store.url" }}
{{- end }}
{{- end }}
