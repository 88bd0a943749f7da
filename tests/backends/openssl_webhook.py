"""A webhook that allows everything, served by OpenSSL from tls.crt and tls.key."""

import argparse
import json
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Allow(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        review["response"] = {"uid": review.pop("request")["uid"], "allowed": True}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


parser = argparse.ArgumentParser()
for option in ("--max", "--ciphers", "--curve", "--client-ca"):
    parser.add_argument(option)
options = parser.parse_args()

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
context.maximum_version = ssl.TLSVersion[options.max or "TLSv1_3"]
context.set_ciphers(f"{options.ciphers or 'DEFAULT'}:@SECLEVEL=0")
if options.curve:
    context.set_ecdh_curve(options.curve)
if options.client_ca:
    context.load_verify_locations(options.client_ca)
    context.verify_mode = ssl.CERT_REQUIRED
context.load_cert_chain("tls.crt", "tls.key")

server = ThreadingHTTPServer(("127.0.0.1", 0), Allow)
server.socket = context.wrap_socket(server.socket, server_side=True)
print("port", server.server_port, flush=True)
server.serve_forever()
