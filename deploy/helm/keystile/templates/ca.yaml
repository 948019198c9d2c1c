{{- /* One file, since each call of genCAWithKey makes another CA. */}}
{{- $ca := .Values.ca }}
{{- $trusted := list }}
{{- if $ca.secretName }}
{{- with dig "data" "tls.crt" "" (lookup "v1" "Secret" .Release.Namespace $ca.secretName) }}
{{- $trusted = append $trusted (b64dec .) }}
{{- end }}
{{- else if or (not (include "keystile.caFromVolume" .)) $ca.extraCertificates }}
{{- $name := include "keystile.caSecret" . }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $data := dict }}
{{- range $ca.generations }}
{{- $cert := printf "ca-%v.crt" . }}
{{- $key := printf "ca-%v.key" . }}
{{- if hasKey $kept $cert }}
{{- $data = merge $data (pick $kept $cert $key) }}
{{- else }}
{{- $new := genCAWithKey (printf "Keystile CA %v of %s" . $.Release.Name | trunc 64) 3650 (genPrivateKey "ecdsa") }}
{{- $data = merge $data (dict $cert (b64enc $new.Cert) $key (b64enc $new.Key)) }}
{{- end }}
{{- $trusted = append $trusted (get $data $cert | b64dec) }}
{{- end }}
{{- $signer := first $ca.generations }}
{{- $_ := set $data "tls.crt" (get $data (printf "ca-%v.crt" $signer)) }}
{{- $_ := set $data "tls.key" (get $data (printf "ca-%v.key" $signer)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "keystile.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- with $ca.extraCertificates }}
{{- if contains "PRIVATE KEY" . }}{{ fail "ca.extraCertificates goes to the agents, so it must hold no key" }}{{ end }}
{{- $trusted = append $trusted . }}
{{- end }}
{{- if $trusted }}
{{- range .Values.networkPolicy.agents.namespaces | default (list .Release.Namespace) }}
{{- /* One that was made by hand, or by another release, is left as it is. */}}
{{- $present := lookup "v1" "ConfigMap" . $ca.configMapName }}
{{- if or (not $present) (eq $.Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $ca.configMapName }}
  namespace: {{ quote . }}
  labels: {{- include "keystile.labels" $ | nindent 4 }}
data:
  ca.pem: |
    {{- range $trusted }}{{ trim . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
