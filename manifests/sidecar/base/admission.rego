# Denies a ConfigMap that has the key "forbidden". OPA answers a POST to / with system.main.
package system

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": object.union({"uid": input.request.uid}, verdict),
}

default verdict := {"allowed": true}

verdict := {"allowed": false, "status": {"message": "the key 'forbidden' is not allowed"}} if {
	input.request.object.data.forbidden
}
