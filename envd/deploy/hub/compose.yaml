# A hub behind nginx, and five daemons that dial out and open no port. Run ./setup.sh first.
x-programs: &programs
  image: ${BASE:-busybox}
  pids_limit: 256
  restart: unless-stopped

x-worker: &worker
  <<: *programs
  networks: [outside]
  working_dir: /work
  volumes:
    - ${PROGRAMS:-../../../target/dist}/envd:/bin/envd:ro
    - ./private/cert.pem:/run/cert.pem:ro
  # The hostname is the Device's name. Its commands are root in the container, and can read its token.
  command: sh -c 'exec envd dial wss://nginx --ca-file /run/cert.pem --device-id $$(hostname) --token-file /run/secrets/$$(hostname)'

services:
  hub:
    <<: *programs
    networks: [inside]
    environment:
      XDG_STATE_HOME: /state
    volumes:
      - ${PROGRAMS:-../../../target/dist}/eip:/bin/eip:ro
      - ${PROGRAMS:-../../../target/dist}/envd:/bin/envd:ro
      - state:/state
    # Only nginx is on its network, so nothing else sees the plain text.
    command: eip hub serve --listen 0.0.0.0:7448 --allow-plaintext --audit-log /state/audit.jsonl
    healthcheck:
      test: [CMD, envd, health, "127.0.0.1:7448"]

  nginx:
    image: ${NGINX_IMAGE:-nginx:stable}
    pids_limit: 64
    restart: unless-stopped
    networks: [inside, outside]
    ports: ["127.0.0.1:${PORT:-8443}:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ./private/cert.pem:/etc/nginx/tls/cert.pem:ro
      - ./private/key.pem:/etc/nginx/tls/key.pem:ro
    command: [nginx, -g, "daemon off;"]
    # With SIGQUIT, nginx would wait for WebSockets that never end.
    stop_signal: SIGTERM

  worker-1: { <<: *worker, hostname: worker-1, secrets: [worker-1] }
  worker-2: { <<: *worker, hostname: worker-2, secrets: [worker-2] }
  worker-3: { <<: *worker, hostname: worker-3, secrets: [worker-3] }
  worker-4: { <<: *worker, hostname: worker-4, secrets: [worker-4] }
  worker-5: { <<: *worker, hostname: worker-5, secrets: [worker-5] }

networks:
  inside: { internal: true }
  outside: {}

volumes:
  state: {}

secrets:
  worker-1: { file: ./private/worker-1 }
  worker-2: { file: ./private/worker-2 }
  worker-3: { file: ./private/worker-3 }
  worker-4: { file: ./private/worker-4 }
  worker-5: { file: ./private/worker-5 }
