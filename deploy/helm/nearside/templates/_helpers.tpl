{{- define "nearside.selector" -}}
app.kubernetes.io/name: nearside
{{- end }}

{{- define "nearside.labels" -}}
{{ include "nearside.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "nearside.metadata" -}}
name: nearside
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "nearside.labels" . | nindent 2 }}
{{- end }}

{{- define "nearside.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "nearside.settings" -}}
{{- $annotations := dict }}
{{- range $key, $value := .Values.sidecarAnnotations }}
{{- $_ := set $annotations $key (toString $value) }}
{{- end }}
sidecar:
  image: {{ include "nearside.image" . | quote }}
  image_pull_policy: {{ .Values.image.pullPolicy | quote }}
  image_pull_secrets: {{ toJson .Values.image.pullSecrets }}
  control_namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $annotations }}
trust_domain: {{ .Values.trustDomain | quote }}
cluster_domain: {{ .Values.clusterDomain | quote }}
keys:
  certificate_lifetime: {{ .Values.keys.certificateLifetime | quote }}
  rotate_ca_every: {{ .Values.keys.rotateCaEvery | quote }}
  rotate_context_key_every: {{ .Values.keys.rotateContextKeyEvery | quote }}
  overlap: {{ .Values.keys.overlap | quote }}
  {{- if .Values.keys.caSecret }}
  ca: /etc/nearside/ca
  {{- end }}
  {{- if .Values.keys.webhookSecret }}
  webhook: /etc/nearside/webhook
  {{- end }}
{{- $config := deepCopy .Values.config }}
{{- if (.Values.redis).enabled }}
{{- if ($config.cluster).redis }}
{{- fail "set `redis.enabled` or `config.cluster.redis`, not both" }}
{{- end }}
{{- $password := include "nearside.redisPassword" . | urlquery | replace "+" "%20" }}
{{- $url := printf "redis://:%s@nearside-redis.%s.svc.%s:6379" $password .Release.Namespace .Values.clusterDomain }}
{{- $_ := set $config "cluster" (set ($config.cluster | default dict) "redis" $url) }}
{{- end }}
config: {{ toJson $config }}
{{- end }}

{{- /* Put among the values, so that every template of one release gets the same. */}}
{{- define "nearside.redisPassword" -}}
{{- if not .Values.redis.password }}
{{- $kept := ((lookup "v1" "Secret" .Release.Namespace "nearside-redis").data).password | default "" | b64dec }}
{{- $_ := set .Values.redis "password" ($kept | default (randAlphaNum 32)) }}
{{- end }}
{{- .Values.redis.password }}
{{- end }}

{{- define "nearside.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Fail
timeoutSeconds: 10
# The control plane adds `caBundle`.
clientConfig:
  service: { name: nearside, namespace: {{ .namespace | quote }}, port: 443, path: {{ .path }} }
{{- end }}
