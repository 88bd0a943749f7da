import os

import kopf


@kopf.on.login()
def login(**kwargs):
    return kopf.login_with_kubeconfig(**kwargs)


@kopf.on.startup()
def configure(settings, **_):
    settings.admission.server = kopf.WebhookServer(
        addr="127.0.0.1", port=int(os.environ["PORT"]), certfile=os.environ["CERT"], pkeyfile=os.environ["KEY"]
    )


@kopf.on.validate("configmaps", id="check")  # served at /check
def check(body, warnings, **_):
    warnings.append("checked by kopf")
    if "forbidden" in body.get("data", {}):
        raise kopf.AdmissionError("key 'forbidden' is not allowed", code=403)


@kopf.on.mutate("configmaps", id="label")  # served at /label
def label(patch, **_):
    patch.metadata.labels["mutated-by"] = "kopf"
