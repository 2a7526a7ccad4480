"""Headless Firefox, driven over WebDriver."""

import contextlib
import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
PATIENCE = 60


class Browser:
    def __init__(self, address):
        self.address = address

    def ask(self, path, body=None, method=None):
        request = urllib.request.Request(
            self.address + path, None if body is None else json.dumps(body).encode(), method=method
        )
        request.add_header("Content-Type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
            return json.load(reply)["value"]

    def open(self, page):
        self.ask("/url", {"url": page.as_uri()})

    def run(self, script, *arguments):
        return self.ask("/execute/sync", {"script": script, "args": arguments})

    def find(self, xpath):
        """Waits until there is one."""
        return "/element/" + self.ask("/element", {"using": "xpath", "value": xpath})[ELEMENT]

    def click(self, xpath):
        self.ask(self.find(xpath) + "/click", {})

    def type(self, xpath, text):
        self.ask(self.find(xpath) + "/value", {"text": text})

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector)

    def boxes(self, selector):
        """Where each element is drawn, in pixels."""
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.getBoundingClientRect().toJSON())"
        return self.run(script, selector)


@contextlib.contextmanager
def firefox(scratch):
    prefix = Path(
        os.environ.get("LOCKSTEP_BROWSER_ENV")
        or subprocess.check_output(["tools/environment", "browser"], text=True).strip()
    )
    log = scratch / "geckodriver.log"
    environment = {**os.environ, "HOME": str(scratch), "TMPDIR": str(scratch), "LD_LIBRARY_PATH": str(prefix / "lib")}
    command = [prefix / "bin/geckodriver", "--port", "0", "--websocket-port", "0"]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, env=environment) as driver:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (found := re.search(r"Listening on (\S+)\n", log.read_text())):
                assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            browser = Browser(f"http://{found[1]}/session")
            options = {
                "binary": str(prefix / "bin/FirefoxApp/firefox"),
                "args": ["-headless", "--width=1400", "--height=900"],
            }
            wanted = {"moz:firefoxOptions": options, "timeouts": {"implicit": 20_000}}
            browser.address += "/" + browser.ask("", {"capabilities": {"alwaysMatch": wanted}})["sessionId"]
            try:
                yield browser
            finally:
                browser.ask("", method="DELETE")
        finally:
            driver.terminate()
