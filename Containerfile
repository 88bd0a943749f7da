# Built by scripts/build-image, which gathers these three files in a context of their own.
# Nothing is pulled and nothing is run, so it builds offline and for any architecture.
FROM scratch

COPY ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY LICENSE webhook-tap /

LABEL org.opencontainers.image.title="webhook-tap" \
      org.opencontainers.image.description="A proxy that shows what happened to each Kubernetes admission call, and why" \
      org.opencontainers.image.licenses="Apache-2.0"

# A number, since the kubelet cannot check runAsNonRoot against a name.
USER 65532:65532
ENTRYPOINT ["/webhook-tap"]
