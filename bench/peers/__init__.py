"""The baselines that are timed on the host. OpenVINO and ncnn need the `peers` extra."""

import os

# Importing these libraries would otherwise send telemetry.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
