apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: nearside
  labels: {{- include "nearside.labels" . | nindent 4 }}
# Selectors and not the webhook decide who has opted in, so other pods start while it is down.
webhooks:
  - name: namespaces.nearside.io
    {{- include "nearside.webhook" (dict "namespace" .Release.Namespace "path" "/inject") | nindent 4 }}
    rules: [{ apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }]
    namespaceSelector:
      matchLabels: { nearside.io/inject: enabled }
    objectSelector:
      matchExpressions: [{ key: nearside.io/inject, operator: NotIn, values: [disabled] }]
  - name: pods.nearside.io
    {{- include "nearside.webhook" (dict "namespace" .Release.Namespace "path" "/inject") | nindent 4 }}
    rules: [{ apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }]
    namespaceSelector:
      matchExpressions: [{ key: nearside.io/inject, operator: NotIn, values: [enabled] }]
    objectSelector:
      matchLabels: { nearside.io/inject: enabled }
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: nearside
  labels: {{- include "nearside.labels" . | nindent 4 }}
webhooks:
  - name: policies.nearside.io
    {{- include "nearside.webhook" (dict "namespace" .Release.Namespace "path" "/validate") | nindent 4 }}
    rules:
      - { apiGroups: [nearside.io], apiVersions: [v1], resources: [servicepolicies], operations: [CREATE, UPDATE] }
