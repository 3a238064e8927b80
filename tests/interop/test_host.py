import errno
import json
import os
import shutil
import signal
import socket
import subprocess

import seccomp
from rig import BINARY, DEPLOY, ROOT, Case, get, until

NOBODY = 65534


def allowed_calls(group):
    """The system calls in one of systemd's sets."""
    listed = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
    names = [line.strip() for line in listed.splitlines()[1:] if line.strip() and "#" not in line]
    return [call for name in names for call in (allowed_calls(name) if name[0] == "@" else [name])]


class Host(Case):
    def test_the_package_serves_unprivileged_under_its_units_filter(self):
        deb = subprocess.check_output([ROOT / "scripts/deb.sh"], text=True).strip()
        subprocess.run(["lintian", "--allow-root", "--fail-on=error,warning", ROOT / deb], check=True)
        subprocess.run(["dpkg-deb", "-x", ROOT / deb, self.dir], check=True)
        binary, unit = self.dir / "usr/bin/mortarmq", self.dir / "mortarmq.service"
        packaged = (self.dir / "usr/lib/systemd/system/mortarmq.service").read_text()
        unit.write_text(packaged.replace("/usr/bin/mortarmq", str(binary)))
        verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True)
        self.assertEqual((verified.returncode, verified.stderr), (0, b""))

        self.serves_with_only(allowed_calls(packaged.split("SystemCallFilter=")[1].split()[0]), binary)

    def test_it_serves_under_the_containers_seccomp_profile(self):
        profile = json.loads((DEPLOY / "seccomp.json").read_text())
        # The build's own folder may be closed to an unprivileged user.
        binary = shutil.copy(BINARY, self.dir)
        self.serves_with_only([name for rule in profile["syscalls"] for name in rule["names"]], binary)

    def serves_with_only(self, calls, binary):
        rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
        for name in calls:
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                rules.add_rule(seccomp.ALLOW, name)
        notices = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        notices.bind(str(self.dir / "notify"))
        notices.settimeout(30)
        for path in (self.dir, self.dir / "notify"):
            path.chmod(0o777)
        options = {"preexec_fn": rules.load, "env": {"NOTIFY_SOCKET": notices.getsockname()}}
        if os.geteuid() == 0:
            options.update(user=NOBODY, group=NOBODY, extra_groups=[])
        client, admin = self.ports(2)
        listeners = {"listen_client": f"127.0.0.1:{client}", "listen_admin": f"127.0.0.1:{admin}"}
        broker = self.serve([binary], options, **listeners)

        self.assertEqual(notices.recv(100).strip(), b"READY=1")
        self.assertIsNotNone(get(admin, "/healthz"))
        self.cli(client, "topics", "create", "orders")
        self.cli(client, "pub", "orders", "hello")
        self.assertEqual(self.cli(client, "sub", "orders", "--group", "g", "--count", "1"), "hello\n")
        broker.send_signal(signal.SIGHUP)
        until("it has reloaded", lambda: "reloaded" in (self.dir / "log").read_text())
        broker.terminate()
        self.assertEqual((notices.recv(100).strip(), broker.wait(30)), (b"STOPPING=1", 0))

    def test_a_host_that_denies_io_uring_is_told_how_to_allow_it(self):
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        rules.add_rule(seccomp.ERRNO(errno.EPERM), "io_uring_setup")
        anywhere = {"listen_client": "127.0.0.1:0", "listen_admin": "127.0.0.1:0"}
        self.assertEqual(self.serve(options={"preexec_fn": rules.load}, **anywhere).wait(30), 1)
        (line,) = (self.dir / "log").read_text().splitlines()
        self.assertIn("kernel.io_uring_disabled", line)

    def test_an_executor_that_loses_its_cpu_in_its_first_turns_still_starts(self):
        # The pause outlasts the preemption timer, which makes glommio park with tasks left to run.
        pause = "inject=io_uring_enter:delay_exit=2000:when=1..6"
        (admin,) = self.ports(1)
        strace = ("strace", "-D", "-f", "-o", os.devnull, "-e", pause, BINARY)
        self.serve(strace, listen_client="127.0.0.1:0", listen_admin=f"127.0.0.1:{admin}")
        until("it is healthy", lambda: get(admin, "/healthz"))
