"""Driving the page."""

import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading

from playwright.sync_api import sync_playwright

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b><script>alert(1)</script>"

# Left alone, Chromium calls its makers' hosts. The last flag stops the calls that the others miss.
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# No flag stops it from trying a route to a public IPv6 address, so it gets no IPv6 socket.
NO_IPV6 = """
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int family, int type, int protocol) {
  if (family != AF_INET6) return syscall(SYS_socket, family, type, protocol);
  errno = EAFNOSUPPORT;
  return -1;
}
"""


@contextlib.contextmanager
def chromium():
    names = [os.environ.get("TEST_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, filter(None, names))), None)
    assert program, "There is no Chromium. Run .ci/install-chromium, or set TEST_CHROMIUM."
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/no_ipv6.so"
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(build, input=NO_IPV6, text=True, check=True)
        environment = {**os.environ, "LD_PRELOAD": library}
        flags = [*LOOPBACK_ONLY, "--disable-gpu", "--disable-software-rasterizer"]
        yield playwright.chromium.launch(executable_path=program, args=flags, env=environment)


@contextlib.contextmanager
def watched(browser, base, **options):
    """A page that must raise nothing, break no policy, and ask for nothing outside `base`."""
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(base_url=base, permissions=permissions, **options)
    page = context.new_page()
    faults = page.faults = []

    def logged(message):
        # Chromium logs each refusal that the server sends, which some tests ask for.
        is_api = re.search(r"/v1/|/openapi\.json", message.location["url"])
        is_refusal = is_api and "Failed to load resource" in message.text
        if message.type == "error" and not is_refusal:
            faults.append(message.text)

    page.on("console", logged)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(base) or faults.append(request.url))
    with contextlib.closing(context):
        yield page
    assert faults == []


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def field(page, label):
    return page.get_by_label(label, exact=True)


def values(page, title="Result"):
    return card(page, title).locator(".values td")


def copied(page, button):
    press(page, button)
    field(page, button).filter(has_text="Copied").wait_for()
    return page.evaluate("navigator.clipboard.readText()")


def saved(page, button):
    with page.expect_download() as started:
        press(page, button)
    return started.value


def run_copied_line(page, cwd=None, **environment):
    """The reply to the curl line, as a shell runs it from the clipboard."""
    line = copied(page, "Copy the curl line")
    environment = {**os.environ, "no_proxy": "*", **environment}
    return json.loads(subprocess.check_output(["sh", "-c", line], env=environment, cwd=cwd))


@contextlib.contextmanager
def proxy(port, prefix):
    """Serves the server on `port` under `prefix`, with the browser's Host. Gives its URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                path = f"/{self.path.removeprefix(prefix)}"
                upstream.request(self.command, path, body or None, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                with contextlib.suppress(ConnectionError):  # the page has moved on
                    self.wfile.write(reply.read())
            return None

        do_GET = do_POST = relay

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
