# A host and two daemons: it calls `listener` over HTTP, and `dialler` connects to it.
# The token crosses this private network in the clear. Anywhere else, use TLS.
x-common: &common
  build:
    context: .
    args:
      BASE: ${BASE:-busybox}
  secrets: [token]

services:
  host:
    <<: *common
    init: true
    volumes:
      - ../../../target/dist/eip:/usr/local/bin/eip:ro
      - ./host.sh:/host.sh:ro
    command: sh /host.sh
    depends_on: [listener, dialler]
  listener:
    <<: *common
    hostname: listener
    command: envd serve --listen 0.0.0.0:7447 --allow-plaintext --token-file /run/secrets/token
  dialler:
    <<: *common
    hostname: dialler
    command: envd dial ws://host:7448 --token-file /run/secrets/token

secrets:
  token:
    file: ./token
