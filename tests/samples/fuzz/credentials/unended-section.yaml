status: {clientCertificateData: "-----BEGIN $-----\n", clientKeyData: "-----BEGIN $\n"}
