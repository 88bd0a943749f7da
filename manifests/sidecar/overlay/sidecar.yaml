# The Service targets the port named https, and each pod resolves that name for itself. Moving the
# name to the sidecar therefore lets pods with and without it serve side by side.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
  namespace: policy
spec:
  template:
    spec:
      containers:
        - name: opa
          ports:
            - {name: upstream, containerPort: 8443}
          # A probe looks a name up in its own container, which no longer has this one.
          readinessProbe:
            httpGet: {port: 8443}
          livenessProbe:
            httpGet: {port: 8443}

        # An ordinary container: before Kubernetes 1.33, a native sidecar's named port is left out
        # of EndpointSlices.
        - name: webhook-tap
          image: webhook-tap
          args:
            - proxy
            # A control-plane firewall must admit this port.
            - --listen=:9443
            - --admin-listen=:9080
            # The webhook's own certificate, so caBundle stays as it is.
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --wait-for-cert
            - --upstream=https://127.0.0.1:8443
            # The two containers load a new certificate at different moments.
            - --upstream-verify=report
            # Both containers get SIGTERM at once, and the webhook must outlast this: OPA waits 10 s.
            - --shutdown-delay=5s
            - --webhook=name=policy.example.com,path=/,type=validating,failure-policy=Fail,configuration=policy
          env:
            - name: WEBHOOK_TAP_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.namespace.name=$(POD_NAMESPACE),k8s.pod.name=$(WEBHOOK_TAP_POD),k8s.pod.uid=$(POD_UID),service.instance.id=$(POD_UID)
          ports:
            - {name: https, containerPort: 9443}
            - {name: tap-admin, containerPort: 9080}
          readinessProbe:
            httpGet: {path: /readyz, port: 9080}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9080}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
