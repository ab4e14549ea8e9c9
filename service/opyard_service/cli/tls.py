"""From --tls-cert and --tls-key to a context, or to an error that names the file at fault."""

import ssl
from pathlib import Path
from typing import NoReturn

from opyard._core.errors import InvalidValue


def server_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """With no `key`, the certificate's file holds that too."""
    if certificate is None:
        if key is not None:
            raise InvalidValue("--tls-key needs --tls-cert.")
        return None
    for flag, file in (("--tls-cert", certificate), ("--tls-key", key or certificate)):
        try:
            file.open("rb").close()
        except OSError as error:
            raise InvalidValue(f"Cannot read {flag} {file}: {error.strerror}.") from None

    def refuse_to_prompt() -> NoReturn:
        raise InvalidValue(f"The key in {key or certificate} is encrypted. Give a decrypted copy.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        raise InvalidValue(_fault(certificate, key, error.reason)) from None
    return context


def _fault(certificate: Path, key: Path | None, reason: str | None) -> str:
    """OpenSSL gives one error for a file of either kind that does not parse."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        return f"--tls-cert {certificate} holds no certificate in PEM."
    if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return f"The key in {key or certificate} is not that of the certificate in {certificate}."
    if reason not in (None, "PEM_LIB"):
        return f"OpenSSL refuses the certificate in {certificate}, or its key: {reason}."
    if key is None:
        return f"--tls-cert {certificate} holds no private key, so give --tls-key too."
    return f"--tls-key {key} holds no private key in PEM."
