status:
  clientCertificateData: |
    -----BEGIN CERTIFICATE-----
    $
    -----END CERTIFICATE-----
  clientKeyData: |
    -----BEGIN PRIVATE KEY-----
    $
    -----END PRIVATE KEY-----
