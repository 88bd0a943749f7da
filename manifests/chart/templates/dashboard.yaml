{{- /* `helm upgrade --reuse-values` from a release without these values leaves them out. */}}
{{- $dashboard := .Values.grafanaDashboard | default dict }}
{{- if $dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "webhook-tap.name" . }}-dashboard
  namespace: {{ $dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- merge dict ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") (include "webhook-tap.labels" . | fromYaml) | toYaml | nindent 4 }}
  {{- with $dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  webhook-tap.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
