"""TLS contexts from the files that a configuration names."""

import ssl

from epd_proxy.config.schema import Tls
from epd_proxy.errors import ConfigError


def listener_context(tls: Tls, reused: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
    """Pass a running listener's context as `reused` to renew its certificate."""
    if tls.cert_file is None:
        return None
    context = reused or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise _unusable("tls.cert_file and tls.key_file", error) from None
    return context


def worker_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise _unusable("tls.worker_ca_file", error) from None


def _unusable(keys: str, error: OSError) -> ConfigError:
    is_content = isinstance(error, ssl.SSLError)
    cause = "expected PEM, with a matching key and no password" if is_content else error.strerror
    return ConfigError(f"{keys}: {cause}")
