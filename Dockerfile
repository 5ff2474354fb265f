FROM python:3.14-slim AS build
ARG EXTRAS=grpc,kubernetes,mooncake,otel,state
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY proxy proxy
RUN python -m venv /opt/epd && /opt/epd/bin/pip install --no-cache-dir -c requirements.lock ".[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/epd /opt/epd
# The Kubernetes client needs a home, and the user has no entry that would name one.
ENV PATH=/opt/epd/bin:$PATH HOME=/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8000
# No shell in between, so that SIGTERM reaches the proxy and it drains.
ENTRYPOINT ["epd-proxy"]
CMD ["serve", "--config", "/etc/epd-proxy/proxy.yaml"]
