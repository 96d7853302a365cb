# For the operator, the webhook and migrate's Job. `check` and `plan` would also need a cache, helm and git.
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN python -m venv /opt/seatrial && /opt/seatrial/bin/pip install --no-cache-dir '/source[spicedb]'

FROM python:3.12-slim
COPY --from=build /opt/seatrial /opt/seatrial
ENV PATH=/opt/seatrial/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["seatrial"]
