package system

default allowed := true

allowed := false if input.request.object.data.forbidden

# Takes memory until the container is killed.
allowed := false if count(numbers.range(1, to_number(input.request.object.data.hog))) == 0

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": {"uid": input.request.uid, "allowed": allowed, "status": {"message": "key 'forbidden' is not allowed"}},
}
