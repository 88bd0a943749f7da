apiVersion: v1
kind: Service
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  selector: {{- include "webhook-tap.selector" . | nindent 4 }}
  # By name, so that old and new pods both serve while a change of `ports` rolls out.
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: admin, port: 8080, targetPort: admin}
