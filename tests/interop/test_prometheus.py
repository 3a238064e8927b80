import json
import subprocess
import urllib.parse

from rig import DEPLOY, Case, get, until


class Prometheus(Case):
    def test_promtool_accepts_hostile_and_colliding_names(self):
        node = self.cluster(e2e_latency_enabled="true")[0]
        for name in ["a.b", "a_b", 'a"b', "a\\b", "a{b", "a b", "注文", "x\",y=\"z"]:
            self.cli(node["client"], "topics", "create", name)
            self.cli(node["client"], "pub", name, "v")
            self.cli(node["client"], "sub", name, "--group", name, "--count", "1")
        checked = subprocess.run(
            ["promtool", "check", "metrics"],
            input=get(node["admin"], "/metrics"), text=True, capture_output=True,
        )
        remarks = (checked.stdout + checked.stderr).splitlines()
        self.assertIn(checked.returncode, (0, 3))
        self.assertEqual([r for r in remarks if not r.startswith("mortarmq_e2e_latency_ms ")], [])
        stats = get(node["admin"], "/stats?format=prometheus&shard=all&topic=*")
        self.assertIn('mortarmq_stats_group_backlog{topic="a\\"b",group="a\\"b"} 0', stats)
        subprocess.run(["promtool", "check", "metrics"], input=stats, text=True, check=True)

    def test_rules_and_panels_are_right_although_three_nodes_report(self):
        nodes = self.cluster(e2e_latency_enabled="true", topic_max_bytes="1MiB")
        (port,) = self.ports(1)
        config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "250ms")
        for n, node in enumerate(nodes, 1):
            config = config.replace(f"mq{n}:7190", f"127.0.0.1:{node['admin']}")
        (self.dir / "p.yml").write_text(config.replace("alerts.yml", str(DEPLOY / "alerts.yml")))
        self.spawn(
            "prometheus", f"--config.file={self.dir}/p.yml", f"--storage.tsdb.path={self.dir}/tsdb",
            f"--web.listen-address=127.0.0.1:{port}",
        )

        def query(text):
            answer = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": text}))
            if answer is None:
                return {"unanswered": 0}
            results = json.loads(answer)["data"]["result"]
            return {r["metric"].get("topic", ""): float(r["value"][1]) for r in results}

        def cli(*args, text=""):
            return self.cli(nodes[0]["client"], *args, text=text)

        def reported(series, value):
            until(f"{series} is {value}", lambda: query(f"count({series} == {value})") == {"": 3})

        cli("topics", "create", "t", "--partitions", "1")
        reported('mortarmq_topic_messages_produced_total{topic="t"}', 0)
        cli("pub", "t", text="v\n" * 100)
        cli("sub", "t", "--group", "g", "--count", "60")
        cli("groups", "seek", "g", "--topic", "t", "--to", "71")
        reported('mortarmq_partition_depth{topic="t"}', 30)

        panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
        dashboard = [panel for panel in panels if panel["type"] != "row"]
        exact = {"State": 0, "Nodes up": 3, "Identity drift": 0, "Connections": 0}
        by_topic = {"Depth": 30, "Backlog": 30, "Consumers": 0, "In flight": 0, "Dead-lettered": 0}
        # This cluster has no certificate, and has refused nothing.
        empty = {"Certificate expires in", "Refusals"}
        rates = {"Produced": 100, "Delivered": 60, "Dropped": 10}

        def is_right(panel):
            title, text = panel["title"].split(" (")[0], panel["targets"][0]["expr"]
            result = query(text.replace("$job", "mortarmq").replace("$__rate_interval", "100s"))
            if title in exact:
                return result.get("") == exact[title]
            if title in by_topic:
                return result.get("t") == by_topic[title]
            if title in rates:
                # Prometheus extrapolates a rate a little, but nowhere near three times over.
                return 0.99 <= result.get("t", 0) * 100 / rates[title] < 2.5
            return "unanswered" not in result and bool(result) != (title in empty)

        titles = {panel["title"].split(" (")[0] for panel in dashboard}
        self.assertLessEqual({*exact, *by_topic, *rates}, titles)
        # A rate needs two scrapes, and the last one may have seen the CLI's connection.
        for panel in dashboard:
            until(f"the panel {panel['title']} is right", lambda: is_right(panel))

        def alerts():
            groups = json.loads(get(port, "/api/v1/rules"))["data"]["groups"]
            rules = [rule for group in groups for rule in group["rules"]]
            self.assertEqual([rule["name"] for rule in rules if rule["health"] == "err"], [])
            # The disk of the machine that runs the test may well be full or slow.
            raised = [rule["name"].removeprefix("MortarMQ") for rule in rules for _ in rule["alerts"]]
            return [name for name in raised if "Disk" not in name and name != "SlowSyncs"]

        expected = ["MessagesDropped", "GroupHasNoMembers"]
        until("a drop and an idle group give one alert each", lambda: alerts() == expected)
        follower = next(node for node in nodes if '"follower"' in get(node["admin"], "/healthz"))
        follower["process"].kill()
        expected = ["MessagesDropped", "Soft", "GroupHasNoMembers", "FollowerLag"]
        # The others may or may not win even shares of the shards that it led.
        outcomes = (expected, [*expected, "LeadersUneven"])
        until("it is soft, and the follower falls behind", lambda: alerts() in outcomes)
