"""llama.cpp's programs, as stand-ins that behave like a GPU build."""

import sys

from workbench.lab.races import llama_cpp

TOOL = """
import http.server, json, sys

flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
on_cpu = flags.get("-ngl") == "0" and flags.get("-dev") == "none"

class Answer(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200), self.end_headers()
        self.wfile.write(json.dumps({"tokens": [1 if on_cpu else 2]}).encode())

if "--port" in flags:
    http.server.HTTPServer((flags["--host"], int(flags["--port"])), Answer).serve_forever()
print(json.dumps([{"backends": "CUDA", "avg_ns": 80_000_000 if on_cpu else 2_000_000}]))
"""


def test_a_gpu_build_is_checked_and_timed_on_the_cpu(tmp_path, monkeypatch):
    (tool := tmp_path / "tool").write_text(f"#!{sys.executable}{TOOL}")
    tool.chmod(0o755)
    monkeypatch.setattr("shutil.which", lambda *_, **__: str(tool))
    assert llama_cpp.milliseconds(tmp_path / "F32.gguf", 1, length=4, tokens=8, flash=False) == 10
    assert llama_cpp.greedy_tokens(tmp_path / "F32.gguf", [5], 1, 1) == [1]
