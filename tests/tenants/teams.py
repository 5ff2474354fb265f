"""Two tenants, `a` and `b`."""

READER = {"X-API-Key": "reader"}


def key(name):
    return {"Authorization": f"Bearer secret-{name}"}


def teams(**settings):
    tenants = {n: {"keys": f"secret-{n}", **settings.get(n, {})} for n in "ab"}
    return {"tenants": tenants, "auth": {"read_key": "reader"}}
