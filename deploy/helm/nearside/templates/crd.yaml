{{- /* A template, since Helm never upgrades what is in crds/. `nearside schema --crd` makes the file. */}}
{{- $crd := .Files.Get "files/crd.json" | fromJson }}
{{- $_ := set $crd.metadata "labels" (include "nearside.labels" . | fromYaml) }}
{{- if .Values.crd.keepOnUninstall }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
{{ toYaml $crd }}
