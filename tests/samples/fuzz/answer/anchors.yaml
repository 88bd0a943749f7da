kind: AdmissionReview
apiVersion: admission.k8s.io/v1
x: &x {allowed: yes, n: [0x1f, 1e3, !!binary YQ==]}
response:
  <<: *x
  uid: 9fe06158-ed2b-4c49-9912-4984e23a424f
  warnings:
  - |
    text
