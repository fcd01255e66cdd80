import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save

from edgeexit.training.backbones import TIMM_NAMES, build_backbone


@pytest.fixture
def hub_state_dict(monkeypatch, tmp_path):
    """Serve random weights from a local hub that closes each connection, and return them."""
    state_dict = timm.create_model(TIMM_NAMES["mobilenetv3-tiny"]).state_dict()
    content = save(state_dict)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", f'"{"2" * 64}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state_dict
        server.shutdown()


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_build_backbone_with_huge_hub_timeout_downloads_weights(
    hub_state_dict, monkeypatch, setting
):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    backbone = build_backbone("mobilenetv3-tiny", 64, 3, pretrained=True)
    expected = hub_state_dict["conv_stem.weight"].flip(1)  # RGB to BGR
    assert torch.equal(backbone.layers["conv_stem"].weight, expected)
