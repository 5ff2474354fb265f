"""Two tenants, `a` and `b`."""


def key(name):
    return {"Authorization": f"Bearer secret-{name}"}


def teams(**settings):
    return {"tenants": {n: {"keys": f"secret-{n}", **settings.get(n, {})} for n in "ab"}}
