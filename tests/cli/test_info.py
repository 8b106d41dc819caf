"""`warploom info`."""

import warploom


def test_it_shows_the_device_the_versions_and_the_backends(cli, device):
    status, out, _ = cli("info", "--device", device)
    rows = {words[0]: words[1] for words in map(str.split, out.splitlines()) if len(words) > 1}
    assert status == 0
    assert rows["device"].startswith(device)
    assert rows["warploom"] == warploom.__version__
    assert {"python", "torch", "triton", "numba", "transformers"} <= rows.keys()
    operators = "attention paged_attention linear rms_norm rope_store_kv silu_mul sample embed"
    backends = {rows[name] for name in operators.split()}
    assert backends <= ({"cpu"} if device == "cpu" else {"hopper", "portable"})
