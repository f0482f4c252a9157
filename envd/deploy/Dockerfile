# An image that holds only the daemon, to copy from. Its context is what `.ci/release` has built:
#   docker build -t envd -f envd/deploy/Dockerfile target/dist
FROM scratch
# The wildcards let a context that has only the daemon build too.
COPY envd LICENSE* NOTICES* /
ENTRYPOINT ["/envd"]
