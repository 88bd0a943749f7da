#!/usr/bin/env bash
# Makes a serving certificate for a Service with openssl alone.
set -euo pipefail

usage() {
  cat <<'END'
Usage: certs/self-signed.sh SERVICE NAMESPACE DIR [DAYS]

Writes tls.crt and tls.key for SERVICE.NAMESPACE.svc, valid for DAYS [default: 365], into DIR.
They are signed by the ca.crt and ca.key there, which the first run makes for ten years. A later
run therefore renews the certificate, and the webhook's caBundle stays as it is.
END
}

die() {
  echo "self-signed.sh: $*" >&2
  exit 2
}

# openssl talks on stderr even when all is well.
quietly() {
  local output
  output=$("$@" 2>&1) || die "$1 $2 failed: $output"
}

new_key() { quietly openssl ecparam -name prime256v1 -genkey -noout -out "$1"; }

case ${1-} in -h | --help) usage && exit ;; esac
(($# == 3 || $# == 4)) || { usage >&2 && exit 2; }
service=$1 namespace=$2 dir=$3 days=${4-365}
for label in "$service" "$namespace"; do
  [[ $label =~ ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$ ]] || die "'$label' is not the name of a Service or a namespace"
done
[[ $days =~ ^[1-9][0-9]{0,3}$ ]] || die "DAYS must be a number from 1 to 9999, not '$days'"
host=$service.$namespace.svc

umask 077
mkdir -p -- "$dir"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A file, since the system's defaults vary and older LibreSSL has no -addext.
cat >"$work/openssl.cnf" <<END
[req]
distinguished_name = subject
[subject]
[authority]
basicConstraints = critical, CA:TRUE, pathlen:0
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
subjectAltName = DNS:$host
authorityKeyIdentifier = keyid
END

if [[ ! -e $dir/ca.crt && ! -e $dir/ca.key ]]; then
  new_key "$work/ca.key"
  quietly openssl req -x509 -new -sha256 -config "$work/openssl.cnf" -extensions authority -days 3650 \
    -subj "/CN=webhook CA" -key "$work/ca.key" -out "$work/ca.crt"
  mv -- "$work/ca.key" "$work/ca.crt" "$dir"
elif [[ ! -e $dir/ca.crt || ! -e $dir/ca.key ]]; then
  die "$dir has only one of ca.crt and ca.key; restore the other, or choose an empty folder for a new CA"
fi

new_key "$work/tls.key"
quietly openssl req -new -config "$work/openssl.cnf" -subj "/CN=$service" -key "$work/tls.key" -out "$work/tls.csr"
quietly openssl x509 -req -sha256 -extfile "$work/openssl.cnf" -extensions server -days "$days" \
  -set_serial "0x$(openssl rand -hex 16)" -CA "$dir/ca.crt" -CAkey "$dir/ca.key" -in "$work/tls.csr" -out "$work/tls.crt"
quietly openssl verify -CAfile "$dir/ca.crt" "$work/tls.crt"
mv -f -- "$work/tls.key" "$work/tls.crt" "$dir"

openssl x509 -noout -checkend $((days * 86400 - 60)) -in "$dir/ca.crt" >/dev/null ||
  echo "warning: $dir/ca.crt expires before the new certificate does, and calls will fail from then on" >&2
echo "Wrote $dir/tls.crt and tls.key for $host. The webhook's caBundle is $dir/ca.crt, in base64." >&2
