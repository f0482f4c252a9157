#!/bin/sh
# Restarts the hub and nginx under one long command and many short ones, and checks that each ran once.
set -eu
cd "$(dirname "$0")"
compose=${COMPOSE:-docker compose}
everywhere() {
    eip --hub "https://127.0.0.1:${PORT:-8443}" --ca-file private/cert.pem --token-file private/me \
        hub run --label role=worker --shell "$1"
}
quietly() {
    said=$(everywhere "$1") || { echo "$said" >&2; return 1; }
}

quietly 'rm -f long short stop'
everywhere 'echo ran >> long; until [ -e stop ]; do sleep 0.2; done; cat long' > private/long &
long=$!
quietly 'until [ -e long ]; do sleep 0.2; done'

rm -f private/restarted
(trap 'touch private/restarted' EXIT; $compose restart hub && $compose restart nginx) &
restarts=$!
count=0
until [ -e private/restarted ]; do
    count=$((count + 1))
    quietly "echo $count >> short"
done
wait $restarts

quietly "seq $count | cmp - short && touch stop"
wait $long
[ "$(grep -c ': ran$' private/long)" = 5 ]
echo "On each of 5 daemons, the long command and $count short ones ran once."
