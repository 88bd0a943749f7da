apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
spec:
  replicas: 2
  minReadySeconds: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: policy}
  template:
    metadata:
      labels: {app: policy}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: opa
          image: openpolicyagent/opa:1.17.0
          args:
            - run
            - --server
            - --addr=:8443
            - --tls-cert-file=/tls/tls.crt
            - --tls-private-key-file=/tls/tls.key
            - --authorization=basic
            - --skip-version-check
            - --log-level=error
            # Keeps serving after SIGTERM while endpoints update.
            - --shutdown-wait-period=10
            - /policy/admission.rego
            - /policy/authz.rego
          ports:
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /health, port: https}
            periodSeconds: 2
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /health, port: https}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: policy, mountPath: /policy, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: policy-tls}
        - name: policy
          configMap: {name: policy}
