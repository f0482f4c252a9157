#!/bin/sh
# Usage: read-only.sh IMAGE NAME TOKEN_SHA256 [PORT]
# Runs envd as PID 1 of a container that can write only /workspace and /tmp. The image needs envd on its PATH.
set -eu
image=$1 name=$2 hash=$3 port=${4:-7447}
exec docker run --detach --name "$name" --read-only --cap-drop ALL --user 10001:10001 \
    --tmpfs /workspace:uid=10001,exec --tmpfs /tmp --workdir /workspace \
    --memory 1g --cpus 1 --pids-limit 512 \
    --publish "127.0.0.1:$port:7447" --health-cmd 'envd health' --health-interval 5s \
    "$image" envd serve --listen 0.0.0.0:7447 --allow-plaintext --token-sha256 "$hash" --device-id "$name"
