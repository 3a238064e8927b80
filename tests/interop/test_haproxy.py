from rig import BINARY, DEPLOY, Case, until


class Haproxy(Case):
    def test_a_client_that_knows_only_the_proxy_survives_a_leader_kill(self):
        # Nothing listens at the advertised addresses, so the proxy is the only way in.
        self.check_a_kill(self.cluster(advertised="127.0.0.2", leaders="single"))

    def test_it_survives_a_kill_in_a_spread_cluster_too(self):
        self.check_a_kill(self.spread(advertised="127.0.0.2"))

    def check_a_kill(self, nodes):
        port, _ = self.haproxy(nodes)
        server = ("--server", f"127.0.0.1:{port}")
        until(
            "the proxy is up",
            lambda: self.spawn(BINARY, "topics", "create", "t", "--partitions", "1", *server).wait()
            == 0,
        )
        leader = until("one leads", lambda: self.writer(nodes))

        lines = [f"{n}\n" for n in range(200_000)]
        producer = self.spawn(BINARY, "pub", "t", *server, stdin=-1, stdout=-1, text=True)
        producer.stdin.write("".join(lines[:100_000]))
        leader["process"].kill()
        self.assertEqual(producer.communicate("".join(lines[100_000:]))[0], "200000\n")
        got = self.cli(port, "sub", "t", "--group", "g", "--idle-exit", "2s")
        self.assertTrue(got == "".join(lines))

    def test_it_starts_although_no_name_resolves(self):
        # A label of over 63 letters is no name, so it fails without a question to any server.
        config = (DEPLOY / "haproxy.cfg").read_text()
        for port in (":7188", ":9324"):
            config = config.replace(port, "x" * 64 + port)
        (self.dir / "haproxy.cfg").write_text(config)
        checked = self.spawn("/usr/sbin/haproxy", "-q", "-c", "-f", self.dir / "haproxy.cfg")
        self.assertEqual(checked.wait(30), 0)
