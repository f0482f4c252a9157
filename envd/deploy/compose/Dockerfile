ARG BASE=busybox
FROM $BASE
COPY --from=envd /envd /usr/local/bin/envd
# The daemon is root, and its Sessions are `agent`, who cannot enter the folder that secrets are put in.
RUN echo agent:x:10001:10001::/workspace:/bin/sh >> /etc/passwd \
 && echo agent:x:10001: >> /etc/group \
 && mkdir -p /workspace /run/secrets \
 && chown 10001:10001 /workspace \
 && chmod 700 /run/secrets
ENV A13N_ENVD_EXECUTION_UID=10001 A13N_ENVD_EXECUTION_GID=10001
WORKDIR /workspace
