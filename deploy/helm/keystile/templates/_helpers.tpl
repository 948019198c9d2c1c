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
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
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

{{- define "keystile.caSecret" -}}
{{- .Values.ca.secretName | default (printf "%s-ca" (include "keystile.name" .)) }}
{{- end }}

{{/* Not empty if the gateway signs with a CA on its volume. An upgrade never changes that unasked,
and `helm template`, which cannot look up a CA that the chart made, would make another each time. */}}
{{- define "keystile.caFromVolume" -}}
{{- if .Values.ca.secretName }}
{{- else if kindIs "bool" .Values.ca.fromVolume }}{{ if .Values.ca.fromVolume }}yes{{ end }}
{{- else if not (lookup "v1" "ConfigMap" .Release.Namespace "") }}yes
{{- else if and .Release.IsUpgrade (include "keystile.persistent" .) }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "keystile.name" .) }}
{{- if and $running (not (contains "--ca-cert" (toJson $running.spec.template.spec.containers))) }}yes{{ end }}
{{- end }}
{{- end }}

{{/* The data of the ConfigMap at /etc/keystile. */}}
{{- define "keystile.policyFiles" -}}
{{- $policy := required "policy is required: pass --set-file policy=keystile.yaml" .Values.policy }}
{{- $files := merge (dict "keystile.yaml" $policy) .Values.files }}
{{- with .Values.boundary }}{{ $_ := set $files "boundary.yaml" . }}{{ end }}
{{- toYaml $files }}
{{- end }}

{{/* What can be told of a policy without the program. The check Job finds the rest. */}}
{{- define "keystile.checkKeys" -}}
{{- $known := list "version" "include" "boundary" "deciders" "connectors" "unmatched" "block" "secrets" "vault" "services" "roles" "approvals" "prices" "canaries" "run" "tests" }}
{{- $parsed := fromYaml . }}
{{- range $key, $_ := omit $parsed "Error" }}
{{- if not (has $key $known) }}
{{- fail (printf "the policy has the unknown key %q; run `keystile check` on it" $key) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Combinations that would install, and then go wrong. */}}
{{- define "keystile.check" -}}
{{- $store := .Values.store }}
{{- include "keystile.checkKeys" .Values.policy }}
{{- include "keystile.checkKeys" .Values.boundary }}
{{- if and (gt (int .Values.replicas) 1) (not $store.url) }}
{{- fail "more than one replica needs store.url: each would otherwise have its own sandboxes and limits" }}
{{- end }}
{{- if and (include "keystile.caFromVolume" .) (not (include "keystile.persistent" .)) }}
{{- fail "set ca.secretName: under `helm template` or ca.fromVolume the CA is on the volume, which needs persistence and no store.url. Each restart would otherwise make a new CA" }}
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
