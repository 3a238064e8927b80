use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{PATIENCE, Wire, until, until_some};

pub fn binary() -> PathBuf {
    std::env::var_os("MORTARMQ_BIN").map_or(env!("CARGO_BIN_EXE_mortarmq").into(), PathBuf::from)
}

/// A directory on a real file system.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Unpacks an archive of `tests/fixtures`.
pub fn extract(name: &str, into: &Path) {
    let archive = format!("{}/tests/fixtures/{name}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    assert!(
        Command::new("tar").args(["-xzf", &archive, "-C"]).arg(into).status().unwrap().success()
    );
}

pub struct Ran {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.stderr);
        String::from_utf8(self.stdout).unwrap()
    }

    /// It succeeded, and said this on standard error.
    #[track_caller]
    pub fn warns(self, saying: &str) -> String {
        assert!(self.stderr.contains(saying), "{}", self.stderr);
        self.ok()
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &str) {
        assert!(
            self.code == code && self.stderr.contains(saying),
            "exit {}: {}",
            self.code,
            self.stderr
        );
    }
}

pub fn run(args: &[&str], input: &[u8]) -> Ran {
    let mut command = Command::new(binary());
    let piped =
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    Ran {
        code: output.status.code().unwrap(),
        stdout: output.stdout,
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

pub struct Node {
    pub dir: TempDir,
    pub settings: Vec<String>,
    /// A shell command to run before the broker, such as a `ulimit`.
    pub prelude: &'static str,
    pub flags: Vec<&'static str>,
    child: Option<Child>,
}

impl Node {
    /// A node that is not started yet.
    pub fn new(settings: &[&str]) -> Self {
        let dir = scratch();
        let base =
            ["listen_client=127.0.0.1:0", "listen_admin=127.0.0.1:0", "segment_max_bytes=4 MiB"];
        let data_dir = format!("data_dir={}", dir.path().join("data").display());
        let settings = base
            .iter()
            .chain([&data_dir.as_str()])
            .chain(settings)
            .map(|setting| (*setting).to_owned())
            .collect();
        Self { dir, settings, prelude: ":", flags: Vec::new(), child: None }
    }

    pub fn start(settings: &[&str]) -> Self {
        let mut node = Self::new(settings);
        node.restart();
        node
    }

    /// Gives it the data of an archive in `tests/fixtures`, which is far older than any retention.
    pub fn unpack(&mut self, name: &str) {
        extract(name, self.dir.path());
        let keys = ["dedup_retention_ms", "retention_ms"];
        self.settings.extend(keys.map(|key| format!("{key}=3000000000000")));
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// The files of a log whose names end like this, in order.
    pub fn files(&self, log: &str, ending: &str) -> Vec<PathBuf> {
        let all = std::fs::read_dir(self.data_dir().join(log))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            all.filter(|path| path.to_str().unwrap().ends_with(ending)).collect();
        files.sort();
        files
    }

    pub fn disk_bytes(&self) -> u64 {
        fn size(path: &Path) -> u64 {
            let file = || path.metadata().map_or(0, |file| file.len());
            std::fs::read_dir(path).map_or_else(
                |_| file(),
                |entries| entries.flatten().map(|entry| size(&entry.path())).sum(),
            )
        }
        size(&self.data_dir())
    }

    /// Starts the process, and waits for nothing.
    pub fn launch(&mut self) {
        self.kill();
        let log = std::fs::File::create(self.dir.path().join("log")).unwrap();
        let mut command = Command::new("sh");
        command
            .arg("-c")
            .arg(format!("{}; exec \"$@\"", self.prelude))
            .arg("sh")
            .arg(binary())
            .arg("serve")
            .args(&self.flags);
        self.child = Some(
            command
                .args(self.settings.iter().flat_map(|setting| ["--set", setting]))
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    /// Kills it if it runs, starts it, and waits until it is healthy.
    pub fn restart(&mut self) {
        self.launch();
        until("the node is healthy", || self.http("/healthz").0 == 200);
    }

    /// Starts it, and expects it to refuse.
    #[track_caller]
    pub fn refuses(&mut self, code: i32, saying: &str) {
        self.launch();
        assert_eq!(self.exit_code(), code, "{}", self.log());
        assert!(self.log().contains(saying) && !self.log().contains("panicked"), "{}", self.log());
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.exit_code(), 0, "{}", self.log());
    }

    pub fn exit_code(&mut self) -> i32 {
        let status =
            until_some("the node exits", || self.child.as_mut().unwrap().try_wait().unwrap());
        self.child = None;
        status.code().unwrap_or(-1)
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
        // Its threads run on until the signal reaches them. One that waits for the disk stops before
        // it does anything more.
        let is_running = |task: std::fs::DirEntry| {
            let status = std::fs::read_to_string(task.path().join("status")).unwrap_or_default();
            !status.contains("iou-")
                && (status.contains("State:\tR") || status.contains("State:\tS"))
        };
        until("it has stopped", || {
            let tasks =
                std::fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
            signal != Signal::SIGSTOP || !tasks.flatten().any(is_running)
        });
    }

    /// Sends SIGHUP, and says whether the files were taken.
    pub fn reload(&self) -> bool {
        let seen = self.log().len();
        self.signal(Signal::SIGHUP);
        until_some("the node has read its files", || {
            let news = &self.log()[seen..];
            let is_taken = news.contains("reloaded");
            (is_taken || news.contains("reload failed")).then_some(is_taken)
        })
    }

    pub fn peak_rss_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .split("VmHWM:")
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >> 10
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn logs(&self, text: &str) {
        until(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    pub fn address(&self, listener: &str) -> String {
        let after = format!("listener={listener} address=");
        until_some("the port is bound", || {
            Some(self.log().split_once(&after)?.1.split_once('\n')?.0.to_owned())
        })
    }

    pub fn wire(&self) -> Wire {
        Wire::connect(&self.address("client"), b"")
    }

    /// The words of `command` are split at spaces.
    pub fn cli(&self, command: &str, input: &[u8]) -> Ran {
        let server = self.address("client");
        run(&command.split(' ').chain(["--server", &server]).collect::<Vec<_>>(), input)
    }

    #[track_caller]
    pub fn ok(&self, command: &str) -> String {
        self.cli(command, b"").ok()
    }

    pub fn request(&self, listener: &str, request_line: &str) -> (u16, String, String) {
        let mut socket = TcpStream::connect(self.address(listener))
            .unwrap_or_else(|error| panic!("{error}: {}", self.log()));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(socket, "{request_line}\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), head.to_owned(), body.to_owned())
    }

    pub fn http(&self, path: &str) -> (u16, String) {
        let (status, _, body) = self.request("admin", &format!("GET {path} HTTP/1.1"));
        (status, body)
    }

    pub fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.http(path).1).unwrap()
    }

    pub fn metrics(&self) -> Metrics {
        let text = self.http("/metrics").1;
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("mortarmq_")?.rsplit_once(' '));
        Metrics(
            samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect(),
        )
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the node's log ---\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(2500))..]
            );
        }
    }
}

pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn sum(&self, family: &str, topic: &str) -> u64 {
        let prefix = format!("{family}{{topic=\"{topic}\"");
        self.0
            .iter()
            .filter(|(series, _)| series.starts_with(&prefix))
            .map(|(_, value)| *value as u64)
            .sum()
    }

    /// Produced, delivered, dropped, dead-lettered and depth, which must add up.
    #[track_caller]
    pub fn tally(&self, topic: &str) -> [u64; 5] {
        let [produced, delivered, dropped, dlq] = ["produced", "delivered", "dropped", "dlq"]
            .map(|name| self.sum(&format!("topic_messages_{name}_total"), topic));
        let depth = self.sum("partition_depth", topic);
        assert_eq!(produced, delivered + dropped + dlq + depth, "the identity fails for {topic}");
        [produced, delivered, dropped, dlq, depth]
    }
}
