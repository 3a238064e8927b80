//! `mortarmq tokens`: makes, lists and revokes the entries of `tokens_file`.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item};

use super::args::{TokensSource, TokensVerb};
use super::failure::{Failure, Outcome};
use super::output::{Style, tell};
use crate::auth::{Token, TokenEntry, Tokens, TokensFile, check_name, digest};
use crate::config::{self, text};

const PACKAGED_CONFIG: &str = "/etc/mortarmq/mortarmq.toml";

pub fn run(verb: TokensVerb, style: Style) -> Outcome {
    match verb {
        TokensVerb::New { entry, sqs } => new(entry, sqs, style),
        TokensVerb::List(source) => list(&locate(source)?, style),
        TokensVerb::Revoke { name, source } => revoke(&name, &locate(source)?, style),
    }
}

fn new(mut token: TokenEntry, sqs: bool, style: Style) -> Outcome {
    check_name(&token.name).map_err(Failure::Usage)?;
    let topics = || token.publish.iter().chain(&token.consume).chain(&token.admin);
    if topics().next().is_none() {
        let problem =
            "a token with no grant on a topic can do nothing; add --publish, --consume or --admin";
        return Err(Failure::Usage(problem.to_owned()));
    }
    let has_inner_star = |grant: &String| grant.strip_suffix('*').unwrap_or(grant).contains('*');
    if topics().chain(&token.group).any(has_inner_star)
        || topics().any(|grant| grant.contains(['>', '#', '+']))
    {
        let problem = "a grant's only wildcard is a * at its end; '*' covers every name";
        return Err(Failure::Usage(problem.to_owned()));
    }
    let secret = format!("mq_{}", random_hex(32)?);
    let (key_id, key) = (format!("MQ{}", random_hex(9)?.to_uppercase()), random_hex(20)?);
    token.sha256 = hex::encode(digest(secret.as_bytes()));
    token.sqs_access_key_id = sqs.then(|| key_id.clone());
    token.sqs_secret_access_key = sqs.then(|| key.clone());
    let entry =
        toml::to_string(&TokensFile { tokens: vec![token] }).expect("plain data always encodes");
    if style == Style::Json {
        let mut made = json!({ "token": secret, "entry": entry });
        if sqs {
            (made["access_key_id"], made["secret_access_key"]) = (key_id.into(), key.into());
        }
        return Ok(writeln!(io::stdout(), "{made}")?);
    }
    writeln!(io::stdout(), "\n{}", entry.trim_end())?;
    tell(&format!("The token, which is shown only now: {secret}"));
    if sqs {
        tell(&format!("For AWS SDKs: AWS_ACCESS_KEY_ID={key_id} AWS_SECRET_ACCESS_KEY={key}"));
    }
    Ok(())
}

fn random_hex(bytes: usize) -> Outcome<String> {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random)
        .map_err(|error| Failure::Failed(format!("no random bytes: {error}")))?;
    Ok(hex::encode(random))
}

fn locate(TokensSource { file, node }: TokensSource) -> Outcome<PathBuf> {
    if let Some(file) = file {
        return Ok(file);
    }
    let packaged = Some(Path::new(PACKAGED_CONFIG)).filter(|path| path.exists());
    let configured = config::tokens_file(node.config.as_deref().or(packaged), &node.set);
    let missing = "no tokens_file is configured; name one with --file or --config";
    configured.and_then(|file| file.ok_or(missing.to_owned())).map_err(Failure::Usage)
}

fn list(path: &Path, style: Style) -> Outcome {
    let tokens = Tokens::load(path).map_err(Failure::Usage)?;
    let row = |token: &Token| {
        json!({
            "name": token.name(),
            "publish": token.principal.publish,
            "consume": token.principal.consume,
            "admin": token.principal.admin,
            "group": token.principal.groups,
            "publish_rate": token.publish_rate,
            "max_connections": token.max_connections,
            "sqs_access_key_id": token.sqs_access_key_id,
        })
    };
    let rows: Vec<Value> = tokens.iter().map(|token| row(token)).collect();
    let columns = ["name", "publish", "consume", "admin", "publish_rate", "max_connections"];
    style.print(&json!({ "tokens": rows }), &rows, &style.columns(&columns, &["group"]))
}

/// The other entries stay as they are written, with their comments.
fn revoke(name: &str, path: &Path, style: Style) -> Outcome {
    let tokens = Tokens::load(path).map_err(Failure::Usage)?;
    let count = tokens.iter().filter(|token| token.name() == name).count();
    if count == 0 {
        let problem = format!("{} has no token named {name:?}; see `tokens list`", path.display());
        return Err(Failure::Refused(problem));
    } else if count == tokens.iter().count() {
        let problem = "no token would be left, and a node refuses such a file; add another first";
        return Err(Failure::Refused(problem.to_owned()));
    }
    let source = text::read(path).map_err(Failure::Usage)?;
    let mut document: DocumentMut = source
        .parse()
        .map_err(|_| Failure::Failed("the file has just changed; retry".to_owned()))?;
    let mut heading = String::new();
    match &mut document["tokens"] {
        Item::ArrayOfTables(tables) => {
            // The comments that open the file are attached to its first entry.
            let first = tables.get(0).filter(|first| first["name"].as_str() == Some(name));
            let comments = first.and_then(|first| first.decor().prefix()?.as_str());
            heading += comments.unwrap_or_default();
            tables.retain(|entry| entry["name"].as_str() != Some(name));
        }
        Item::Value(toml_edit::Value::Array(entries)) => entries.retain(|entry| {
            entry.as_inline_table().and_then(|entry| entry["name"].as_str()) != Some(name)
        }),
        _ => {}
    }
    replace(path, &format!("{heading}{document}")).map_err(|error| {
        Failure::Failed(format!("cannot rewrite {}: {error}; run this as root", path.display()))
    })?;
    style.print_row(&json!({ "revoked": count }), &["revoked"])?;
    tell("It works until each node has this change and is reloaded: systemctl reload mortarmq");
    Ok(())
}

/// Replaces a file in one step, and keeps its owner and mode.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize()?;
    let (old, directory) = (path.metadata()?, path.parent().expect("a file is in a directory"));
    let mut new = tempfile::NamedTempFile::new_in(directory)?;
    fchown(&new, Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.write_all(text.as_bytes())?;
    new.as_file().sync_all()?;
    new.persist(&path)?;
    std::fs::File::open(directory)?.sync_all()
}
