from gateway.access.keys import digest_of


def secret(name):
    return f"rg-secret-of-{name}-0123456789"


def key(name, **settings):
    return {"name": name, "sha256": digest_of(secret(name)), **settings}


def bearer(name):
    return {"authorization": f"Bearer {secret(name)}"}
