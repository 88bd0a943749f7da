# Without this, any pod could replace the policy through OPA's own API.
package system.authz

default allow := false

allow if [input.method, input.path] in {["POST", [""]], ["GET", ["health"]]}
