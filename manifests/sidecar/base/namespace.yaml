apiVersion: v1
kind: Namespace
metadata:
  name: policy
  labels:
    pod-security.kubernetes.io/enforce: restricted
