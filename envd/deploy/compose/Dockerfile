ARG BASE=busybox
FROM $BASE
COPY --from=envd /envd /usr/local/bin/envd
WORKDIR /workspace
