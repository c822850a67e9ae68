{{- $secrets := dict "settings" "nearside-settings" "ca" .Values.keys.caSecret "webhook" .Values.keys.webhookSecret }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "nearside.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A replica is ready a moment before kube-proxy leads to it. Until then, `helm --wait` and a rollout hold on.
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "nearside.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nearside.labels" . | nindent 8 }}
        nearside.io/inject: disabled
      annotations:
        checksum/settings: {{ include "nearside.settings" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: nearside
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: control
          image: {{ include "nearside.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [control, --settings, /etc/nearside/settings/settings.json]
          # As a sidecar has them, since the config may name them.
          env:
            {{- range $name, $path := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "NODE_NAME" "spec.nodeName" "NODE_IP" "status.hostIP" }}
            - { name: {{ $name }}, valueFrom: { fieldRef: { fieldPath: {{ $path }} } } }
            {{- end }}
          ports:
            - { name: nearside, containerPort: 6473 }
            - { name: sidecars, containerPort: 6474 }
            - { name: webhook, containerPort: 6475 }
          readinessProbe:
            httpGet: { path: /readyz, port: nearside }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: nearside }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /etc/nearside/{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - { name: {{ $name }}, secret: { secretName: {{ $secret | quote }} } }
        {{- end }}
        {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "nearside.selector" . | nindent 20 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "nearside.metadata" . | nindent 2 }}
spec:
  selector: {{- include "nearside.selector" . | nindent 4 }}
  ports:
    - { name: sidecars, port: 6474, targetPort: sidecars }
    - { name: webhook, port: 443, targetPort: webhook }
