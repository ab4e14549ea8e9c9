#!/usr/bin/python3 -IS
"""Exit with 0 if this container's server is ready. Unlike urllib, http.client uses no proxy."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

TIMEOUT_SECONDS = 8

host = os.environ.get("OPYARD_HOST", "").strip("[]")
host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
port = int(os.environ.get("OPYARD_HTTP_PORT") or 8470)
connection = HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
if os.environ.get("OPYARD_TLS_CERT"):
    # The certificate is for the server's public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=context)
try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except (OSError, HTTPException) as error:
    sys.exit(f"No server answers on {host}:{port}: {error}")
if status != 200:
    sys.exit(f"The server on {host}:{port} is not ready: status {status}")
