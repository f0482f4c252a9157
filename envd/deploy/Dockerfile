# An image that holds only the daemon, to copy from. Its context is what `.ci/release` has built:
#   docker build -t envd -f envd/deploy/Dockerfile target/dist
FROM scratch
COPY envd /envd
ENTRYPOINT ["/envd"]
