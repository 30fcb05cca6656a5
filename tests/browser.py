"""Headless Chromium, which can reach nothing but a folder that is served to it."""

import json
import os
import queue
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from targets.machines import tool


def visit(folder, page):
    """Open the page, and give the JSON that it posts."""
    tool(folder, "chromium", "--version")
    posted = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", "--headless", "--disable-gpu", "--no-first-run", "--no-proxy-server"]
        command += ["--disable-background-networking", "--disable-component-update"]
        command += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={folder}/profile"]
        address = f"http://127.0.0.1:{server.server_port}/{page}"
        with subprocess.Popen([*command, address], start_new_session=True) as browser:
            try:
                return posted.get(timeout=180)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
