FROM python:3.11-slim

RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[s3,delta,iceberg,dashboard]"

# A named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 dasknw \
    && install --directory --owner dasknw --group dasknw /app/demo /app/state
USER 1000
WORKDIR /app
ENV XDG_STATE_HOME=/app/state

CMD ["dasknw", "--help"]
