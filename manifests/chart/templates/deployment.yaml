{{- include "webhook-tap.validate" . -}}
{{- $hasCAs := or .Values.upstream.caBundle .Values.otlp.caBundle -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # An old pod leaves only once its replacement has been ready long enough to be in the endpoints.
  minReadySeconds: 3
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "webhook-tap.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "webhook-tap.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named webhook-tap would add WEBHOOK_TAP_* variables, the prefix of the proxy's flags.
      enableServiceLinks: false
      # The delay, then up to 32 s for calls in flight and 5 s to flush telemetry.
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds 40 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "webhook-tap.selector" $ | nindent 14 }}
          matchLabelKeys: [pod-template-hash]
        {{- end }}
        {{- end }}
      containers:
        - name: webhook-tap
          image: {{ include "webhook-tap.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - proxy
            - --listen=:{{ .Values.ports.https }}
            - --admin-listen=:{{ .Values.ports.admin }}
            - --shutdown-delay={{ .Values.shutdownDelaySeconds }}s
            - --tls-cert=/etc/webhook-tap/tls/tls.crt
            - --tls-key=/etc/webhook-tap/tls/tls.key
            - {{ print "--upstream=" .Values.upstream.url | quote }}
            {{- if .Values.upstream.caBundle }}
            - --upstream-ca=/etc/webhook-tap/ca/upstream.crt
            {{- end }}
            {{- with .Values.upstream.serverName }}
            - {{ print "--upstream-server-name=" . | quote }}
            {{- end }}
            {{- range .Values.webhooks }}
            - {{ print "--webhook=" (include "webhook-tap.webhook" .) | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: WEBHOOK_TAP_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: {{ include "webhook-tap.resourceAttributes" . | quote }}
            {{- /* Kinds are listed only where a cluster was asked: otherwise the version is Helm's own. One before 1.34 would turn false with an upgrade. */}}
            {{- $version := semver .Capabilities.KubeVersion.Version }}
            {{- if and (.Capabilities.APIVersions.Has "v1/Service") (semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version) }}
            - name: WEBHOOK_TAP_KUBE_VERSION
              value: "{{ $version.Major }}.{{ $version.Minor }}"
            {{- end }}
            {{- with .Values.otlp }}
            {{- if .endpoint }}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ quote .endpoint }}
            {{- end }}
            - name: OTEL_EXPORTER_OTLP_PROTOCOL
              value: {{ quote .protocol }}
            {{- if .caBundle }}
            - name: OTEL_EXPORTER_OTLP_CERTIFICATE
              value: /etc/webhook-tap/ca/otlp.crt
            {{- end }}
            {{- if .headersSecret.name }}
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: {{ quote .headersSecret.name }}
                  key: {{ quote .headersSecret.key }}
                  # A missing Secret should cost telemetry, not keep the proxy from starting.
                  optional: true
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: https
              containerPort: {{ .Values.ports.https }}
            - name: admin
              containerPort: {{ .Values.ports.admin }}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tls, mountPath: /etc/webhook-tap/tls, readOnly: true}
            {{- if $hasCAs }}
            - {name: ca, mountPath: /etc/webhook-tap/ca, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tls
          secret:
            secretName: {{ include "webhook-tap.tlsSecret" . | quote }}
        {{- if $hasCAs }}
        - name: ca
          configMap:
            name: {{ include "webhook-tap.name" . }}-ca
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
