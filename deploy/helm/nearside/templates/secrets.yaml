# A Secret, since the config may hold Redis's password or a collector's token.
apiVersion: v1
kind: Secret
metadata:
  name: nearside-settings
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nearside.labels" . | nindent 4 }}
data:
  settings.json: {{ include "nearside.settings" . | fromYaml | toJson | b64enc }}
---
# The control plane keeps its CA and context keys here.
apiVersion: v1
kind: Secret
metadata:
  name: nearside-keys
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nearside.labels" . | nindent 4 }}
