import hashlib
import http.client
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from unittest import mock

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from rig import BINARY, ROOT, Case, get, until

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
OLD = "AWS.SimpleQueueService."
INVALID = "InvalidParameterValue"


def arn(name):
    return f"arn:aws:sqs:us-east-1:000000000000:{name}"


def policy(target, attempts=1):
    own = {"deadLetterTargetArn": arn(target), "maxReceiveCount": str(attempts)}
    return {"RedrivePolicy": json.dumps(own)}


def client(port, key="key", secret="secret"):
    return boto3.client(
        "sqs",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=key,
        aws_secret_access_key=secret,
        config=Config(retries={"total_max_attempts": 1}, parameter_validation=False),
    )


def digest(attributes):
    """As the developer guide gives it."""
    md5 = hashlib.md5()
    for name, own in sorted(attributes.items()):
        value = own.get("BinaryValue") or own["StringValue"].encode()
        kind = b"\2" if "BinaryValue" in own else b"\1"
        for flag, field in [(b"", name.encode()), (b"", own["DataType"].encode()), (kind, value)]:
            md5.update(flag + len(field).to_bytes(4) + field)
    return md5.hexdigest()


class Sqs(Case):
    def start(self, **settings):
        self.native, self.port, self.admin = self.ports(3)
        self.node = self.serve(
            listen_client=f"127.0.0.1:{self.native}",
            listen_admin=f"127.0.0.1:{self.admin}",
            listen_sqs=f"127.0.0.1:{self.port}",
            **settings,
        )
        until("it serves", lambda: get(self.admin, "/healthz"))
        self.sqs = client(self.port)

    def create(self, name, **attributes):
        return self.sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]

    def receive(self, url, **more):
        everything = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]}
        asked = {"QueueUrl": url, "MaxNumberOfMessages": 10, **everything, **more}
        return self.sqs.receive_message(**asked).get("Messages", [])

    def refuses(self, code, call, **request):
        with self.assertRaises(ClientError) as caught:
            call(**request)
        self.assertEqual(caught.exception.response["Error"]["Code"], code, caught.exception)
        return type(caught.exception).__name__

    def token(self, name, *flags):
        command = [BINARY, "tokens", "new", name, "--sqs", "--json", *flags]
        made = json.loads(subprocess.run(command, check=True, stdout=-1).stdout)
        with open(self.dir / "tokens", "a") as file:
            file.write(made["entry"])
        return made["access_key_id"], made["secret_access_key"], made["token"]

    def test_queues_their_attributes_and_their_tags(self):
        self.start()
        sqs, url = self.sqs, self.create("q", VisibilityTimeout="0")
        self.assertEqual(url, f"http://127.0.0.1:{self.port}/000000000000/q")
        self.assertEqual(
            [self.create("q"), sqs.get_queue_url(QueueName="q")["QueueUrl"]], [url] * 2
        )
        sqs.set_queue_attributes(QueueUrl=url, Attributes={"DelaySeconds": "900"})
        shown = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
        names = ("VisibilityTimeout", "DelaySeconds", "MessageRetentionPeriod", "QueueArn")
        self.assertEqual([shown[name] for name in names], ["0", "900", "345600", arn("q")])
        for code, name, attributes in [
            ("QueueAlreadyExists", "q", {"DelaySeconds": "1"}),
            (INVALID, "a b", {}),
            (INVALID, "x" * 81, {}),
            (INVALID, "new.fifo", {}),
            (INVALID, "new", {"FifoQueue": "true"}),
            (INVALID, "new", policy("none")),
            (INVALID, "new", policy("q", 1001)),
            ("InvalidAttributeName", "new", {"Colour": "red"}),
            ("InvalidAttributeName", "new", {"ContentBasedDeduplication": "true"}),
            ("InvalidAttributeValue", "new", {"VisibilityTimeout": "43201"}),
            (OLD + "UnsupportedOperation", "new", {"Policy": "{}"}),
            (OLD + "UnsupportedOperation", "new", {"KmsMasterKeyId": "k"}),
        ]:
            self.refuses(code, sqs.create_queue, QueueName=name, Attributes=attributes)
        self.assertNotIn("new", self.cli(self.native, "topics", "list"))

        sqs.tag_queue(QueueUrl=url, Tags={"a": "", "b é": "2"})
        sqs.untag_queue(QueueUrl=url, TagKeys=["a"])
        self.assertEqual(sqs.list_queue_tags(QueueUrl=url)["Tags"], {"b é": "2"})
        self.refuses(INVALID, sqs.tag_queue, QueueUrl=url, Tags={str(n): "" for n in range(50)})
        urls = [self.create(f"q{n}") for n in range(3)]
        pages = sqs.get_paginator("list_queues").paginate(PaginationConfig={"PageSize": 3})
        self.assertEqual([page["QueueUrls"] for page in pages], [[url, *urls[:2]], urls[2:]])
        sqs.purge_queue(QueueUrl=url)
        sqs.delete_queue(QueueUrl=url)
        for call in (sqs.purge_queue, sqs.delete_queue, sqs.receive_message, sqs.list_queue_tags):
            raised = self.refuses(OLD + "NonExistentQueue", call, QueueUrl=url)
            self.assertEqual(raised, "QueueDoesNotExist")

    def test_messages_keep_their_attributes_and_their_leases(self):
        self.start()
        sqs, url = self.sqs, self.create("q")
        attributes = {
            "text": {"DataType": "String", "StringValue": "é"},
            "n.a": {"DataType": "Number.int", "StringValue": "-1e3"},
            "raw": {"DataType": "Binary", "BinaryValue": b"looks like text"},
            "L" * 256: {"DataType": "String", "StringValue": "x" * 100_000},
        }
        sent = sqs.send_message(
            QueueUrl=url, MessageBody="😀" * 200_000, MessageAttributes=attributes
        )
        (first,) = self.receive(url)
        self.assertTrue(
            first["Body"] == "😀" * 200_000 and first["MessageAttributes"] == attributes
        )
        self.assertEqual(
            (first["MessageId"], first["MD5OfBody"]), (sent["MessageId"], sent["MD5OfMessageBody"])
        )
        self.assertEqual(
            {own["MD5OfMessageAttributes"] for own in (sent, first)}, {digest(attributes)}
        )
        self.assertEqual(self.receive(url), [])
        handle = {"QueueUrl": url, "ReceiptHandle": first["ReceiptHandle"]}
        sqs.change_message_visibility(**handle, VisibilityTimeout=1)
        (again,) = self.receive(url, WaitTimeSeconds=20, MessageAttributeNames=["n.*"])
        self.assertEqual(again["MD5OfMessageAttributes"], digest({"n.a": attributes["n.a"]}))
        self.assertEqual(again["Attributes"]["ApproximateReceiveCount"], "2")
        times = {own["Attributes"]["ApproximateFirstReceiveTimestamp"] for own in (first, again)}
        self.assertEqual(len(times), 1)
        hide = sqs.change_message_visibility
        self.refuses(OLD + "MessageNotInflight", hide, **handle, VisibilityTimeout=1)
        self.refuses(
            "ReceiptHandleIsInvalid", sqs.delete_message, **{**handle, "QueueUrl": self.create("r")}
        )
        for _ in range(2):
            sqs.delete_message(**handle)

        started = time.monotonic()
        sent = sqs.send_message(QueueUrl=url, MessageBody="later", DelaySeconds=1)
        (later,) = self.receive(url, WaitTimeSeconds=20)
        self.assertGreaterEqual(time.monotonic() - started, 1)
        self.assertEqual(later["MessageId"], sent["MessageId"])
        self.assertFalse({"MessageAttributes", "MD5OfMessageAttributes"} & set(later))

        send = {"QueueUrl": url, "MessageBody": "m"}
        for code, wrong in [
            ("MissingParameter", {"MessageBody": ""}),
            ("InvalidMessageContents", {"MessageBody": "\x01"}),
            (INVALID, {"MessageBody": "x" * (2**20 + 1)}),
            (INVALID, {"DelaySeconds": 901}),
            (INVALID, {"MessageDeduplicationId": "d"}),
            (INVALID, {"MessageAttributes": {"AWS.a": attributes["text"]}}),
            (INVALID, {"MessageAttributes": {"a": {"DataType": "Number", "StringValue": "NaN"}}}),
            (INVALID, {"MessageAttributes": {f"a{n}": attributes["text"] for n in range(11)}}),
        ]:
            self.refuses(code, sqs.send_message, **{**send, **wrong})
        for wrong in (
            {"MaxNumberOfMessages": 11},
            {"WaitTimeSeconds": 21},
            {"VisibilityTimeout": -1},
        ):
            self.refuses(INVALID, sqs.receive_message, QueueUrl=url, **wrong)

    def test_a_batch_has_a_result_for_each_entry(self):
        self.start()
        sqs, url = self.sqs, self.create("q")

        def codes(call, entries):
            results = call(
                QueueUrl=url, Entries=[{"Id": str(n), **own} for n, own in enumerate(entries)]
            )
            return len(results["Successful"]), [
                (own["Id"], own["Code"]) for own in results["Failed"]
            ]

        bodies = [{"MessageBody": body} for body in ("a", "\0", "b")]
        self.assertEqual(
            codes(sqs.send_message_batch, bodies), (2, [("1", "InvalidMessageContents")])
        )
        handles = [{"ReceiptHandle": own["ReceiptHandle"]} for own in self.receive(url)] + [
            {"ReceiptHandle": "x"}
        ]
        partly = (2, [("2", "ReceiptHandleIsInvalid")])
        hidden = [{**own, "VisibilityTimeout": 0} for own in handles]
        self.assertEqual(codes(sqs.change_message_visibility_batch, hidden), partly)
        self.assertEqual(codes(sqs.delete_message_batch, handles), partly)
        for code, ids, size in [
            ("EmptyBatchRequest", "", 1),
            ("TooManyEntriesInBatchRequest", "abcdefghijk", 1),
            ("BatchEntryIdsNotDistinct", "aa", 1),
            ("InvalidBatchEntryId", ".", 1),
            ("BatchRequestTooLong", "ab", 600_000),
        ]:
            entries = [{"Id": own, "MessageBody": "x" * size} for own in ids]
            self.assertEqual(
                self.refuses(OLD + code, sqs.send_message_batch, QueueUrl=url, Entries=entries),
                code,
            )
        self.assertEqual(self.receive(url), [])

    def test_a_fifo_queue_keeps_order_and_drops_repeats(self):
        self.start()
        sqs, url = self.sqs, self.create("q.fifo", FifoQueue="true")
        self.refuses("MissingParameter", sqs.send_message, QueueUrl=url, MessageBody="m")
        self.refuses(INVALID, sqs.send_message, QueueUrl=url, MessageBody="m", MessageGroupId="g")
        sqs.set_queue_attributes(QueueUrl=url, Attributes={"ContentBasedDeduplication": "true"})

        def send(group, body):
            return sqs.send_message(QueueUrl=url, MessageBody=body, MessageGroupId=group)[
                "MessageId"
            ]

        ids = [send(*own) for own in ("a1", "a2", "b1", "b3")]
        self.assertEqual((len(set(ids)), ids[0]), (3, ids[2]))
        for _ in range(2):
            heads = self.receive(url, ReceiveRequestAttemptId="retried")
            self.assertEqual([own["Body"] for own in heads], ["1", "3"])
        self.assertEqual(self.receive(url), [])
        sqs.delete_message(QueueUrl=url, ReceiptHandle=heads[0]["ReceiptHandle"])
        self.assertEqual([own["Body"] for own in self.receive(url)], ["2"])
        sqs.set_queue_attributes(QueueUrl=url, Attributes={"DeduplicationScope": "messageGroup"})
        self.assertEqual(len({send(group, "4") for group in "ccd"}), 2)

        self.cli(self.native, "topics", "create", "wide.fifo", "--partitions", "2")
        self.refuses("InvalidAttributeValue", self.create, name="wide.fifo", FifoQueue="true")
        self.create("wide.fifo", FifoQueue="true", DeduplicationScope="messageGroup")

    def test_a_record_from_kcat_fails_is_explained_and_is_redriven(self):
        (kafka,) = self.ports(1)
        self.start(listen_kafka=f"127.0.0.1:{kafka}")
        sqs, dead, url = self.sqs, self.create("dead"), self.create("t", **policy("dead", 2))
        kcat = ["kcat", "-b", f"127.0.0.1:{kafka}", "-t", "t"]
        subprocess.run(
            [*kcat, "-P", "-k", "k", "-H", "h=v"], input=b"\xff\n", check=True, timeout=60
        )

        def tally():
            lines = [
                line.rsplit(" ", 1)
                for line in get(self.admin, "/metrics").splitlines()
                if '{topic="t"' in line
            ]
            families = (
                "produced_total",
                "delivered_total",
                "dropped_total",
                "dlq_total",
                "partition_depth",
            )
            counts = [
                sum(int(value) for series, value in lines if name in series) for name in families
            ]
            self.assertEqual(counts[0], sum(counts[1:]))
            return counts

        def move(**more):
            sqs.start_message_move_task(SourceArn=arn("dead"), **more)
            tasks = sqs.list_message_move_tasks
            (task,) = until(
                "it ends",
                lambda: [
                    own
                    for own in tasks(SourceArn=arn("dead"))["Results"]
                    if own["Status"] != "RUNNING"
                ],
            )
            return task["Status"], task["ApproximateNumberOfMessagesMoved"]

        for ending in ("back", "elsewhere"):
            (got,) = self.receive(url)
            shown = {name: own["StringValue"] for name, own in got["MessageAttributes"].items()}
            self.assertEqual((got["Body"], shown), ("/w==", {"h": "v", "mq-encoding": "base64"}))
            self.assertIn("to an SQS client", self.cli(self.native, "explain", "t", "--key", "k"))
            sqs.change_message_visibility(
                QueueUrl=url, ReceiptHandle=got["ReceiptHandle"], VisibilityTimeout=0
            )
            self.receive(url, VisibilityTimeout=0)
            self.assertIn("dead_lettered", self.cli(self.native, "explain", "t", "--key", "k"))
            self.assertIn(
                "\t000000000000\tlease\t2\tfalse\t", self.cli(self.native, "dlq", "list", "t")
            )
            if ending == "back":
                self.assertEqual(
                    (tally(), move(), tally()), ([1, 0, 0, 1, 0], ("COMPLETED", 1), [2, 0, 0, 1, 1])
                )
        other = self.create("other")
        self.assertEqual(
            (move(DestinationArn=arn("other")), tally()), (("COMPLETED", 1), [2, 0, 0, 2, 0])
        )
        self.assertEqual(
            ([own["Body"] for own in self.receive(other)], self.receive(dead)), (["/w=="], [])
        )

        self.assertEqual(sqs.list_dead_letter_source_queues(QueueUrl=dead)["queueUrls"], [url])
        number = {"n": {"DataType": "Number", "StringValue": "1"}}
        sqs.send_message(QueueUrl=dead, MessageBody="direct", MessageAttributes=number)
        self.assertEqual(move(), ("FAILED", 0))
        read = subprocess.run(
            [*kcat[:-1], "dead", "-C", "-e", "-q", "-f", "%s %h"], stdout=-1, timeout=60
        )
        self.assertEqual(read.stdout, b"direct n=1")
        self.refuses(INVALID, sqs.start_message_move_task, SourceArn=arn("t"))
        self.refuses("ResourceNotFoundException", sqs.cancel_message_move_task, TaskHandle="x")

    def test_the_javascript_sdk_makes_every_call(self):
        key, secret, _ = self.token("js", "--admin=", "--publish=", "--consume=")
        self.start(tokens_file=self.dir / "tokens")
        script = ROOT / "tests/interop/sqs.cjs"
        subprocess.run(
            ["node", script, f"http://127.0.0.1:{self.port}", key, secret], check=True, timeout=60
        )

    def test_signatures_grants_and_quotas(self):
        root = self.token("root", "--admin=", "--publish=", "--consume=")
        sender = self.token("sender", "--publish=q", "--publish-rate=1KiB", "--max-connections=1")
        owner = self.token("owner", "--admin=own", "--consume=own")
        self.start(tokens_file=self.dir / "tokens")
        self.sqs, limited = client(self.port, *root[:2]), client(self.port, *sender[:2])
        url, _ = self.create("q"), self.create("other")
        send = {"QueueUrl": url, "MessageBody": "a"}

        self.refuses("InvalidClientTokenId", client(self.port).send_message, **send)
        self.refuses("SignatureDoesNotMatch", client(self.port, root[0]).send_message, **send)
        with mock.patch(
            "botocore.auth.get_current_datetime", lambda: datetime.now(UTC) - timedelta(minutes=16)
        ):
            self.refuses("SignatureDoesNotMatch", self.sqs.send_message, **send)
        for alter in (
            lambda request, **_: setattr(request, "body", request.body.replace(b'"a"', b'"b"')),
            lambda request, **_: request.headers.update({"X-Amz-Target": "AmazonSQS.DeleteQueue"}),
        ):
            altered = client(self.port, *root[:2])
            altered.meta.events.register("before-send", alter)
            self.refuses("SignatureDoesNotMatch", altered.send_message, **send)
        for status, more in [
            (403, {}),
            (403, {"Authorization": "Bearer no"}),
            (200, {"Authorization": f"Bearer {root[2]}"}),
        ]:
            plain = http.client.HTTPConnection("127.0.0.1", self.port)
            plain.request("POST", "/", "{}", {"X-Amz-Target": "AmazonSQS.ListQueues", **more})
            self.assertEqual(plain.getresponse().status, status)
            plain.close()
        self.assertEqual(self.receive(url), [])

        self.assertEqual(limited.list_queues()["QueueUrls"], [url])
        for call in (limited.receive_message, limited.purge_queue, limited.delete_queue):
            self.refuses("AccessDenied", call, QueueUrl=url)
        self.refuses("AccessDenied", limited.create_queue, QueueName="q2")
        self.refuses(
            "AccessDenied",
            client(self.port, *owner[:2]).create_queue,
            QueueName="own",
            Attributes=policy("q"),
        )
        self.refuses("RequestThrottled", client(self.port, *sender[:2]).list_queues)
        limited.send_message(QueueUrl=url, MessageBody="x" * 100_000)
        self.refuses("RequestThrottled", limited.send_message, **send)
        subprocess.run(
            [BINARY, "tokens", "revoke", "sender", "--file", self.dir / "tokens"],
            check=True,
            capture_output=True,
        )
        self.node.send_signal(signal.SIGHUP)
        until("it has reloaded", lambda: "reloaded" in (self.dir / "log").read_text())
        self.refuses("InvalidClientTokenId", limited.list_queues)

    def test_celery_loses_no_task_when_the_leader_is_killed_behind_haproxy(self):
        self.check_celery_through_a_kill(self.cluster("sqs", leaders="single"), lambda: None)

    def test_celery_loses_no_task_through_moves_and_a_kill_in_a_spread_cluster(self):
        nodes = self.spread("sqs")
        self.check_celery_through_a_kill(nodes, lambda: self.grow(nodes))

    def check_celery_through_a_kill(self, nodes, before):
        (_, port), done = self.haproxy(nodes), self.dir / "done"
        done.mkdir()
        own = {"SQS_PORT": str(port), "DONE_DIR": str(done), "AWS_DEFAULT_REGION": "us-east-1"}
        self.enterContext(mock.patch.dict(os.environ, own))
        # An import would keep the port of the test before.
        app = runpy.run_path(str(ROOT / "tests/interop/tasks.py"))["app"]
        self.addCleanup(app.close)

        def submit(number):
            """Its sender has no promise until a call has returned."""
            try:
                return app.send_task("note", [number])
            except Exception:
                return None

        until("the first is sent", lambda: submit(0))
        worker = "-m celery -A tasks worker --pool threads --concurrency 4".split()
        self.spawn(sys.executable, *worker, cwd=ROOT / "tests/interop", stdout=subprocess.DEVNULL)
        for number in range(1, 120):
            until("it is sent", lambda: submit(number))
            if number == 60:
                until("some are done", lambda: len(os.listdir(done)) >= 5)
                before()
                until("one leads", lambda: self.writer(nodes))["process"].kill()
        until("all are done", lambda: len(os.listdir(done)) == 120)
