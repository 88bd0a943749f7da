{{- if or .Values.upstream.caBundle .Values.otlp.caBundle }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "webhook-tap.name" . }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
data:
  {{- with .Values.upstream.caBundle }}
  upstream.crt: {{ quote . }}
  {{- end }}
  {{- with .Values.otlp.caBundle }}
  otlp.crt: {{ quote . }}
  {{- end }}
{{- end }}
