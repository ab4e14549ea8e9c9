#!/bin/sh
# Installs a requirement into the image's environment, with the build's secrets if it has any.
set -eu

if [ -s /run/secrets/pip-conf ]; then export PIP_CONFIG_FILE=/run/secrets/pip-conf; fi
if [ -s /run/secrets/ca-bundle ]; then export PIP_CERT=/run/secrets/ca-bundle; fi

/opt/opyard/bin/pip install --disable-pip-version-check --no-compile "$1"
find /opt/opyard/lib/*/site-packages/scipy -type d -name tests -prune -exec rm -r {} +
# The server's user cannot write bytecode. Unchecked hashes stay valid whatever a builder or a
# registry does to the files' times.
/opt/opyard/bin/python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash /opt/opyard/lib
