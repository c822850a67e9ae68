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

{{- /* Helm reads a number as a float, and would print 20261226 with an exponent. */}}
{{- define "nearside.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "nearside.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- $_ := set $texts $key (include "nearside.text" $value) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- define "nearside.image" -}}
{{ .Values.image.repository }}:{{ include "nearside.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{- /* `helm upgrade --reuse-values` brings none of a newer chart's defaults. */}}
{{- define "nearside.webhookPort" -}}
{{ (.Values.webhook).port | default 10250 }}
{{- end }}

{{- define "nearside.settingsKey" -}}
{{ include "nearside.settings" . | sha256sum | trunc 16 }}.json
{{- end }}

{{- /* What the control plane's container shares with the one that checks its settings. */}}
{{- define "nearside.container" -}}
image: {{ include "nearside.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
# As a sidecar has them, since the config may name them.
env:
  {{- range $name, $path := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "NODE_NAME" "spec.nodeName" "NODE_IP" "status.hostIP" }}
  - { name: {{ $name }}, valueFrom: { fieldRef: { fieldPath: {{ $path }} } } }
  {{- end }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "nearside.placement" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ include "nearside.texts" .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "nearside.settings" -}}
sidecar:
  image: {{ include "nearside.image" . | quote }}
  image_pull_policy: {{ .Values.image.pullPolicy | quote }}
  image_pull_secrets: {{ toJson .Values.image.pullSecrets }}
  control_namespace: {{ .Release.Namespace | quote }}
  annotations: {{ include "nearside.texts" .Values.sidecarAnnotations }}
webhook_port: {{ include "nearside.webhookPort" . }}
{{- if eq (toString .Values.gatewayApi) "false" }}
ignores_routes: true
{{- end }}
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
{{- $config := deepCopy (.Values.config | default dict) }}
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
{{- include "nearside.text" .Values.redis.password }}
{{- end }}

{{- define "nearside.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: {{ .failurePolicy | default "Fail" }}
timeoutSeconds: {{ .timeout | default 10 }}
# The control plane adds `caBundle`.
clientConfig:
  service: { name: nearside, namespace: {{ .namespace | quote }}, port: 443, path: {{ .path }} }
{{- end }}
