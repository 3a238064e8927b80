use tracing::level_filters::LevelFilter;

use super::Config;
use super::keys::KEYS;

fn load(source: impl AsRef<[u8]>) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), source).unwrap();
    super::load(Some(file.path()), &[])
}

#[test]
fn the_example_lists_every_key_and_holds_the_defaults() {
    let example = include_str!("../../scripts/deploy/mortarmq.toml");
    assert!(load(example).unwrap() == load("topic_max_bytes = '10 GiB'").unwrap());
    assert!(load("").unwrap() == Config::default());
    for (key, _) in KEYS {
        let set = |line: &str| line.trim_start_matches("# ").starts_with(&format!("{key} = "));
        assert!(example.lines().any(set), "the example lacks {key}");
        assert!(
            include_str!("../../docs/configuration.md").contains(&format!("`{key}`")),
            "the manual lacks {key}"
        );
    }
}

#[test]
fn files_load_as_editors_save_them() {
    let text = "\u{feff}log_level\t=  \"WARN\" \r\nsegment_max_bytes='2 mib'\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for config in [load(text).unwrap(), load(utf16).unwrap()] {
        assert_eq!((config.log_level, config.segment_max_bytes), (LevelFilter::WARN, 2 << 20));
    }
}

#[test]
fn bytes_that_are_not_text_are_refused_with_their_line() {
    for source in [&b"node_id = 1\r\n# caf\xe9\r\n"[..], b"\n\0n\0o\0"] {
        let error = load(source).err().unwrap();
        assert!(error.contains("line 2: this is not UTF-8"), "{error}");
    }
}

#[test]
fn a_mistake_is_named_by_line_and_key() {
    for (line, expected) in [
        ("retension_ms = 5", "unknown key \"retension_ms\"; the nearest valid key is retention_ms"),
        ("node_id = \"one\"", "node_id: expected a whole number"),
        ("segment_max_bytes = 1024", "segment_max_bytes: expected at least 1 MiB"),
        ("segment_max_bytes = 64 MiB", "segment_max_bytes: "),
        ("listen_client = \"0.0.0.0:7188\"", "listen_client: is beyond loopback"),
        ("cores = [1023]", "cores: this process may only use"),
        ("peers = [{ node_id = 1, peer = \"a:1\", client = \"a:2\" }]", "peers: expected 3 or 5"),
    ] {
        let error = load(format!("# first\n\n{line}\n")).err().unwrap();
        assert!(error.contains(&format!("line 3: {expected}")), "{error}");
    }
}

#[test]
fn an_error_never_quotes_the_secret() {
    for line in ["peer_secret = hunter2hunter2", "peer_secret \"hunter2hunter2==\""] {
        let error = load(line).err().unwrap();
        assert!(error.contains("line 1: peer_secret") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn overrides_need_no_quotes() {
    let set = [
        "data_dir=2024",
        "listen_client=127.0.0.1:0",
        "disk_max_bytes=1 GiB",
        "metrics_enabled=false",
    ];
    let config = super::load(None, &set.map(String::from)).unwrap();
    assert_eq!((config.data_dir, config.listen_client.port()), ("2024".into(), 0));
    assert_eq!((config.policy.disk_max_bytes, config.metrics_enabled), (Some(1 << 30), false));
}

#[test]
fn the_admin_core_is_dedicated_from_four_cpus() {
    let pinned = Config { cores: Some(vec![1]), ..Config::default() };
    assert_eq!(Config::default().layout(&[0, 1], usize::MAX), (vec![0, 1], 0));
    assert_eq!(Config::default().layout(&[2, 3, 4, 5], usize::MAX), (vec![3, 4, 5], 2));
    assert_eq!(
        (pinned.layout(&[0, 1], usize::MAX), pinned.layout(&[0, 1, 2, 3], usize::MAX)),
        ((vec![1], 1), (vec![1], 0))
    );
}

#[test]
fn the_default_cores_follow_a_cpu_quota() {
    let host: Vec<_> = (0..64).collect();
    assert_eq!(Config::default().layout(&host, 2), (vec![0, 1], 0));
    assert_eq!(Config::default().layout(&host, 4), (vec![1, 2, 3], 0));
    let chosen = Config { cores: Some(vec![40, 41, 42]), ..Config::default() };
    assert_eq!(chosen.layout(&host, 2), (vec![40, 41, 42], 0));
}

#[test]
fn a_time_in_milliseconds_may_have_a_unit() {
    let set = |pair: &str| super::load(None, &[pair.to_owned()]).map(|it| it.policy.retention_ms);
    assert_eq!(set("retention_ms=7d"), Ok(604_800_000));
    assert_eq!(set("retention_ms=250"), Ok(250));
    assert!(set("retention_ms=10M").unwrap_err().contains("minutes or months"));
    assert!(set("poll_max_wait_ms=1h").unwrap_err().contains("65535"));
}

#[test]
fn a_path_is_never_taken_for_a_folder_named_after_shell_syntax() {
    let set = |path: &str| super::load(None, &[format!("data_dir={path}")]).map(|it| it.data_dir);
    assert_eq!(set("~/mq"), Ok(std::env::home_dir().unwrap().join("mq")));
    for path in ["~other/mq", "$HOME/mq", "/srv/${NAME}/mq"] {
        assert!(set(path).unwrap_err().contains("in full"), "{path}");
    }
}

#[test]
fn only_a_spread_cluster_gets_more_shards_than_cores() {
    let peer = |id| format!("{{node_id={id},peer='127.0.0.1:7{id}89',client='127.0.0.1:7{id}88'}}");
    for (nodes, cores, text, shards) in [
        (0, 2, "", 2),
        (3, 2, "", 9),
        (5, 8, "", 40),
        (5, 32, "", 64),
        (3, 100, "", 100),
        (3, 2, "leaders = 'single'", 2),
        (3, 2, "shards = 4", 4),
        (3, 2, "disk_max_bytes = '20 MiB'", 5),
    ] {
        let peers = (1..=nodes).map(peer).collect::<Vec<_>>().join(",");
        let config =
            load(format!("peer_secret = 'between-nodes'\npeers = [{peers}]\n{text}")).unwrap();
        assert_eq!(config.first_shards(cores), shards, "{nodes} nodes of {cores} cores: {text}");
    }
}
