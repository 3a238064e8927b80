import base64
import fcntl
import json
import os
import subprocess
import sys

from rig import ROOT, Case, get, until

HOSTILE = "<img src=x onerror=\"document.title='owned'\"> & <b>注</b>"


class Browser(Case):
    def chromium(self):
        """Starts one, and gives a function that calls its page over the DevTools pipe."""
        (commands, to_browser), (from_browser, replies) = os.pipe(), os.pipe()

        def place_pipes():
            moved = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (commands, replies)]
            os.dup2(moved[0], 3)
            os.dup2(moved[1], 4)

        flags = (
            "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --no-proxy-server"
            " --disable-background-networking --disable-component-update --remote-debugging-pipe"
        ).split() + ["--no-sandbox"] * (os.geteuid() == 0)
        browser = self.spawn(
            "chromium", *flags, f"--user-data-dir={self.dir}/profile", "--window-size=900,560",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            preexec_fn=place_pipes, close_fds=False,
        )
        os.close(commands)
        os.close(replies)
        stream = self.enterContext(open(from_browser, "rb"))
        self.addCleanup(browser.wait, 30)
        self.addCleanup(os.close, to_browser)
        session = {}

        def call(method, **params):
            message = {"id": 1, "method": method, "params": params, **session}
            os.write(to_browser, json.dumps(message).encode() + b"\0")
            for _ in range(1000):
                reply = json.loads(b"".join(iter(lambda: stream.read(1).strip(b"\0"), b"")))
                if "id" in reply:
                    return reply["result"]
            raise AssertionError(f"no reply to {method}")

        target = call("Target.createTarget", url="about:blank")
        session.update(call("Target.attachToTarget", flatten=True, **target))
        return call

    def test_the_example_page_publishes_shows_html_as_text_and_outlives_a_restart(self):
        web, client, ws, admin = self.ports(4)
        origin = f"http://127.0.0.1:{web}"
        settings = dict(
            listen_client=f"127.0.0.1:{client}", listen_admin=f"127.0.0.1:{admin}",
            listen_ws=f"127.0.0.1:{ws}", ws_origins=f"['{origin}']",
        )
        broker = self.serve(**settings)
        pages = ROOT / "docs/browser"
        self.spawn(sys.executable, "-m", "http.server", web, "-b", "127.0.0.1", "-d", pages)
        until("both serve", lambda: get(admin, "/healthz") and get(web, "/"))
        call = self.chromium()

        def run(script):
            return call("Runtime.evaluate", expression=script)["result"].get("value")

        def submit(form, field, value):
            run(f"document.forms.{form}.{field}.value = {json.dumps(value)}")
            run(f"document.forms.{form}.requestSubmit()")

        call("Page.navigate", url=origin)
        until("the script has run", lambda: run("!!document.forms.connect?.onsubmit"))
        submit("connect", "url", f"ws://127.0.0.1:{ws}")
        until("it is connected", lambda: "Connected." in run("document.body.innerText"))
        submit("publish", "value", HOSTILE)
        self.cli(client, "pub", "chat", "<script>alert(1)</script>")
        acked = 'delivered_total{topic="chat"} 2'
        until("the page has acknowledged both", lambda: acked in get(admin, "/metrics"))

        shown = run("[...document.querySelectorAll('td:last-child')].map(td => td.textContent) + ''")
        self.assertIn(HOSTILE, shown)
        self.assertEqual(run("document.querySelectorAll('td *').length"), 0)
        self.assertIn(HOSTILE, self.cli(client, "sub", "chat", "--group", "g", "--count", "2"))

        broker.kill()
        broker.wait()
        until("it has noticed", lambda: "Reconnecting" in run("document.body.innerText"))
        submit("publish", "value", "typed meanwhile")
        self.serve(**settings)
        row = "[...document.querySelectorAll('td')].some(td => td.textContent == 'typed meanwhile')"
        until("it has published and joined again", lambda: run(row))
        got = self.cli(client, "sub", "chat", "--group", "g", "--idle-exit", "1s")
        self.assertEqual(got, "typed meanwhile\n")
        (ROOT / "target").mkdir(exist_ok=True)
        screenshot = base64.b64decode(call("Page.captureScreenshot")["data"])
        (ROOT / "target/browser.png").write_bytes(screenshot)

    def test_the_client_runs_a_job_queue_on_node(self):
        client, ws, admin = self.ports(3)
        self.serve(
            listen_client=f"127.0.0.1:{client}", listen_admin=f"127.0.0.1:{admin}",
            listen_ws=f"127.0.0.1:{ws}", ws_origins="['https://app.example']",
        )
        until("it serves", lambda: get(admin, "/healthz"))
        # Node 20 needs the flag, and 22 ignores it.
        node = ["node", "--experimental-websocket", ROOT / "tests/interop/jobs.mjs"]
        subprocess.run([*node, f"ws://127.0.0.1:{ws}"], check=True, timeout=30)
        letters = self.cli(client, "dlq", "list", "jobs", "--json").splitlines()
        self.assertEqual([json.loads(letter)["detail"] for letter in letters], ["no such user"])
        self.assertIn('produced_total{topic="jobs"} 1', get(admin, "/metrics"))
