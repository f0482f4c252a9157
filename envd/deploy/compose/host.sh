#!/bin/sh
# Counts to 20 on both daemons. Cut the network meanwhile: no line is lost, and none comes twice.
set -e
count='for n in $(seq 20); do echo "$(hostname) $n"; sleep 1; done'
eip --on http://listener:7447 --token-file /run/secrets/token run --shell "$count" &
eip --on listen:0.0.0.0:7448 --allow-plaintext --token-file /run/secrets/token run --shell "$count"
wait $!
