apiVersion: v1
kind: Service
metadata:
  name: policy
spec:
  selector: {app: policy}
  ports:
    - {name: https, port: 443, targetPort: https}
