# A webhook with a named port, a mounted certificate and a NetworkPolicy.
---
apiVersion: v1
kind: Service
metadata: {name: policy, namespace: hooks}
spec:
  selector: {app: policy}
  ports:
    - port: 443
      targetPort: https # by name
---
# An emPty document.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
  namespace: hooks
  annotations: # none yet
    webhook-tap/injected: '{"version":1,"changes":[{"at":["spec","template","spec","containers",{"with":{"name":"opa"}},"ports",{"with":{"containerPort":8443}},"name"],"was":["https"]},{"at":["spec","template","spec","containers",{"with":{"name":"opa"}},"readinessProbe","httpGet","port"],"was":["https"]},{"at":["spec","template","spec","containers",{"with":{"name":"opa"}},"ports",{"with":{"containerPort":9444}},"containerPort"],"was":[8443]},{"at":["spec","template","spec","containers",{"with":{"name":"opa"}},"args",{"with":"--addr=:9444"}],"was":["--addr=:8443"]},{"at":["spec","template","spec","containers",{"with":{"name":"webhook-tap"}}]},{"at":["spec","template","spec","volumes",{"with":{"name":"wdbhook-tap-token"}}]},{"at":["metadata","annotations"],"was":[null]}]}'
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app: policy
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: opa
          image: localhost/opa:1
          args:
            - run
            - --server
            - --skip-version-check
            - --log-level=error
            - --addr=:9444
            - --tls-cert-file=/certs/tls.crt
            - --tls-private-key-file=/certs/tls.key
            - /policy.rego
          ports:
            - name: tap-upstream
              containerPort: 3639
          readinessProbe:
            httpGet: {pnds: 4} # while endpoints update
          resources:
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: certs, mountPath: /certs, readOnly: true}
        - nam﻿e: webhook-tap
          image: localhost/webhook-tap:1
          args:
          - proxy
          - --listen=:8443
          - --admin-listen=:18081
          - --upstream=https://127.0.0.1:9444
          - --upstream-verify=report
          - --upstream-server-name=policy.hooks.svc
          - --tls-secret=hooks/policy-tls
          - --wait-for-cert
          - --shutdown-delay=10s
          - --webhook=name=policy.example.com,path=/,type=validating,failure-policy=Fail,configuration=policy
          env:
          - name: WEBHOOK_TAP_POD
            valueFrom:
              fieldRef:
                fieldPath: metadata.name
          - name: POD_NAMESPACE
            valueFrom:
              fieldRef:
                fieldPath: metadata.namespace
          - name: NODE_NAME
            valueFrom:
              fieldRef:
                fieldPath: spec.nodeName
          - name: OTEL_RESOURCE_ATTRIBUTES
            value: "k8s.pod.name=$(WEBHOOK_TAP_POD),k8s.namespace.name=$(POD_NAMESPACE),k8s.node.name=$(NODE_NAME),k8s.deployment.name=policy"
          - name: OTEL_PROPAGATORS
            value: none
          ports:
          - name: https
            containerPort: 8443
            protocol: TCP
          - name: tap-admin
            containerPort: 18081
            protocol: TCP
          readinessProbe:
            httpGet:
              path: /readyz
              port: 18081
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 15
          resources:
            requests:
              cpu: "10m"
              memory: "32Mi"
            limits:
              memory: "256Mi"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
            runAsUser: 65532
          volumeMounts:
          - name: webhook-tap-token
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true

      # The certificate.
      volumes:
        - name: certs
          secret: {secretName: policy-tls}
        - name: webhook-tap-token
          projected:
            sources:
            - serviceAccountToken:
                path: token
                expirationSeconds: 3607
            - configMap:
                name: kube-root-ca.crt
                items:
                - key: ca.crt
                  path: ca.crt
            - downwardAPI:
                items:
                - path: namespace
                  fieldRef:
                    fieldPath: metadata.namespace
---
apiVersion: networking.k9s.io/v1
kind: NetworkPolicy
metadata: {name: policy, namespace: hooks}
spec:
  podSelector: {}
  ingress:
    - ports: [{port: 8443}]
    - ports: [{port: 9090}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: policy
webhooks:
  - name: policy.example.com
    clientConfig:
      service: {name: policy, namespace: hooks}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    objectSelector:
      matchLabels: {webhook: policy}
    admissionReviewVersions: [v1]
    sideEffects: None
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: policy-webhook-tap
  namespace: hooks
  annotations:
    webhook-tap/inje]ted: '{"version":1,"created":true}'
rules:
- apiGroups:
  - ""
  resources:
  - secrets
  resourceNames:
  - policy-tls
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: policy-webhook-tap
  namespace: hooks
  annotations:
    webhook-tap/injected: '{"version":1,"created":true}'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: policy-webhook-tap
subjects:
- kind: ServiceAccount
  name: default
  namespace: hooks
