apiVersion: v1
kind: ServiceAccount
metadata: {{- include "nearside.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside
  labels: {{- include "nearside.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [limitranges, namespaces, pods, resourcequotas, services], verbs: [list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
  - { apiGroups: [nearside.io], resources: [servicepolicies, workloadpolicies], verbs: [list, watch] }
  - { apiGroups: [nearside.io], resources: [servicepolicies/status, workloadpolicies/status], verbs: [patch] }
  {{- if ne (toString .Values.gatewayApi) "false" }}
  - { apiGroups: [gateway.networking.k8s.io], resources: [grpcroutes, httproutes], verbs: [list, watch] }
  - { apiGroups: [gateway.networking.k8s.io], resources: [grpcroutes/status, httproutes/status], verbs: [patch] }
  {{- end }}
  - { apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create] }
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nearside-roots]
    verbs: [list, watch, create, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [nearside]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearside
  labels: {{- include "nearside.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nearside }
subjects: [{ kind: ServiceAccount, name: nearside, namespace: {{ .Release.Namespace | quote }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "nearside.metadata" . | nindent 2 }}
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [nearside-keys], verbs: [list, watch, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "nearside.metadata" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearside }
subjects: [{ kind: ServiceAccount, name: nearside, namespace: {{ .Release.Namespace | quote }} }]
{{- range $role, $verbs := dict "edit" "create, update, patch, delete, deletecollection" "view" "get, list, watch" }}
---
# Whoever may {{ $role }} a namespace's Services may {{ $role }} their policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside-{{ $role }}
  labels:
    {{- include "nearside.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - { apiGroups: [nearside.io], resources: [servicepolicies, workloadpolicies], verbs: [{{ $verbs }}] }
{{- end }}
{{- range $role := list "viewer" "operator" }}
---
# For people who use the commands. docs/console.md says what else each lets them do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside-{{ $role }}
  labels: {{- include "nearside.labels" $ | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [namespaces, nodes, pods, services], verbs: [get, list] }
  - { apiGroups: [""], resources: [pods/proxy], verbs: [get] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [get] }
  - { apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get, list] }
  - { apiGroups: [batch], resources: [jobs], verbs: [get] }
  - { apiGroups: [nearside.io], resources: [servicepolicies, workloadpolicies], verbs: [get, list] }
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [servicepolicies.nearside.io, workloadpolicies.nearside.io]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [nearside]
    verbs: [get]
  {{- if eq $role "operator" }}
  - { apiGroups: [""], resources: [pods/portforward], verbs: [get, create] }
  {{- end }}
{{- end }}
