#!/bin/sh
# Makes a certificate, a token for each daemon, and one for you, all in ./private.
set -eu
cd "$(dirname "$0")"
umask 077
mkdir -p private
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=nginx \
    -keyout private/key.pem -out private/cert.pem \
    -addext subjectAltName=DNS:nginx,IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE 2> /dev/null

# Compose wants every secret to be there before it runs anything.
(cd private && touch worker-1 worker-2 worker-3 worker-4 worker-5)
token() { ${COMPOSE:-docker compose} run --rm -T hub eip hub token "$@" < /dev/null; }
for n in 1 2 3 4 5; do
    token "worker-$n" --label role=worker > "private/worker-$n"
done
token --operator me > private/me
