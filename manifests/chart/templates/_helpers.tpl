{{- define "webhook-tap.name" -}}
{{- $name := contains "webhook-tap" .Release.Name | ternary .Release.Name (print .Release.Name "-webhook-tap") -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* The name that the apiserver expects in the certificate of a Service. */}}
{{- define "webhook-tap.host" -}}
{{ include "webhook-tap.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "webhook-tap.selector" -}}
app.kubernetes.io/name: webhook-tap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "webhook-tap.labels" -}}
{{ include "webhook-tap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* cert-manager's Secret has a name of its own, so that it and Helm never claim the same one. */}}
{{- define "webhook-tap.tlsSecret" -}}
{{- $suffix := .Values.tls.certManager.enabled | default false | ternary "-issued" "-tls" -}}
{{- .Values.tls.existingSecret | default (print (include "webhook-tap.name" .) $suffix) -}}
{{- end }}

{{- define "webhook-tap.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* A number in a values file arrives as a float, and a long one would print as 2.026e+07. */ -}}
{{- if kindIs "float64" $tag }}{{ $tag = int64 $tag }}{{ end -}}
{{ .Values.image.repository }}:{{ $tag }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* The value of one --webhook flag. */}}
{{- define "webhook-tap.webhook" -}}
name={{ .name }}
{{- if hasKey . "path" }},path={{ .path | default "/" }}{{ end }}
{{- with .type }},type={{ . }}{{ end }}
{{- with .failurePolicy }},failure-policy={{ . }}{{ end }}
{{- with .configuration }},configuration={{ . }}{{ end }}
{{- end }}

{{/* A key or a value in OTEL_RESOURCE_ATTRIBUTES. `$(NAME)` stays, for the kubelet to expand. */}}
{{- define "webhook-tap.percentEncoded" -}}
{{ . | replace "%" "%25" | replace "," "%2C" | replace "=" "%3D" | replace " " "%20" }}
{{- end }}

{{- define "webhook-tap.resourceAttributes" -}}
k8s.namespace.name={{ .Release.Namespace }},k8s.deployment.name={{ include "webhook-tap.name" . -}}
,k8s.pod.name=$(WEBHOOK_TAP_POD),k8s.pod.uid=$(POD_UID),k8s.node.name=$(NODE_NAME),service.instance.id=$(POD_UID)
{{- range $key, $value := .Values.otlp.resourceAttributes -}}
,{{ include "webhook-tap.percentEncoded" $key }}={{ include "webhook-tap.percentEncoded" $value }}
{{- end }}
{{- end }}

{{/* Mistakes that span several values, for which the schema could give no clear message. */}}
{{- define "webhook-tap.validate" -}}
{{- $upstream := .Values.upstream -}}
{{- if and .Values.tls.existingSecret .Values.tls.certManager.enabled -}}
  {{- fail "set either tls.existingSecret or tls.certManager.enabled, not both" -}}
{{- end -}}
{{- if eq (int .Values.ports.https) (int .Values.ports.admin) -}}
  {{- fail "ports.https and ports.admin must differ" -}}
{{- end -}}
{{- if and (hasPrefix "http://" $upstream.url) (or $upstream.caBundle $upstream.serverName) -}}
  {{- fail "upstream.caBundle and upstream.serverName need an https:// upstream.url" -}}
{{- end -}}
{{- if regexMatch (printf "^https?://%s[.:/]" (include "webhook-tap.host" . | regexQuoteMeta)) (print $upstream.url "/") -}}
  {{- fail "upstream.url is this release's own Service; give the webhook's" -}}
{{- end -}}
{{- if contains "PRIVATE KEY" (print $upstream.caBundle .Values.otlp.caBundle) -}}
  {{- fail "a caBundle holds a private key, and would go into a ConfigMap; give only certificates" -}}
{{- end -}}
{{- end }}
