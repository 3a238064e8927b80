//! The small commands that need no broker: tokens, completions and the manual page.

use std::io::Write;

use clap::CommandFactory;
use serde_json::json;

use super::args::{Cli, EXAMPLES, Tokens};
use super::failure::{Failure, Outcome};
use super::output::{Style, tell};
use crate::auth::{Token, TokensFile, digest};

pub fn tokens(Tokens::New { name, publish, consume, admin }: Tokens, style: Style) -> Outcome {
    if publish.is_empty() && consume.is_empty() && admin.is_empty() {
        return Err(Failure::Usage(
            "a token with no grant can do nothing; add --publish, --consume or --admin".to_owned(),
        ));
    }
    if [&publish, &consume, &admin]
        .into_iter()
        .flatten()
        .any(|prefix| prefix.contains(['*', '>', '#', '+']))
    {
        return Err(Failure::Usage(
            "a grant is a plain prefix, with no wildcard; '' covers every topic".to_owned(),
        ));
    }
    let mut random = [0; 32];
    getrandom::fill(&mut random)
        .map_err(|error| Failure::Failed(format!("no random bytes: {error}")))?;
    let secret = format!("mq_{}", hex::encode(random));
    let token =
        Token { name, sha256: hex::encode(digest(secret.as_bytes())), publish, consume, admin };
    let entry =
        toml::to_string(&TokensFile { tokens: vec![token] }).expect("plain data always encodes");
    if style == Style::Json {
        return Ok(writeln!(std::io::stdout(), "{}", json!({ "token": secret, "entry": entry }))?);
    }
    writeln!(std::io::stdout(), "\n{}", entry.trim_end())?;
    tell(&format!("The token, which is shown only now: {secret}"));
    Ok(())
}

pub fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mortarmq", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// One page, with a section for each command.
pub fn man() -> Outcome {
    let (mut page, mut root) = (Vec::new(), Cli::command().disable_help_subcommand(true));
    let man = clap_mangen::Man::new(root.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    writeln!(page, ".SH COMMANDS")?;
    describe("mortarmq", &mut root, &mut page)?;
    writeln!(page, ".SH EXAMPLES\n{}", verbatim(EXAMPLES.trim_start_matches("Examples:\n")))?;
    writeln!(
        page,
        ".SH CONFIGURATION\nThe package reads /etc/mortarmq/mortarmq.toml. The defaults are:"
    )?;
    writeln!(page, "{}", verbatim(include_str!("../../scripts/deploy/mortarmq.toml")))?;
    Ok(std::io::stdout().write_all(&page)?)
}

fn describe(path: &str, command: &mut clap::Command, page: &mut Vec<u8>) -> std::io::Result<()> {
    if command.has_subcommands() {
        return command
            .get_subcommands_mut()
            .try_for_each(|sub| describe(&format!("{path} {}", sub.get_name()), sub, page));
    }
    let help = command
        .clone()
        .bin_name(path)
        .disable_help_flag(true)
        .term_width(72)
        .render_help()
        .to_string();
    writeln!(page, ".SS {path}\n{}", verbatim(&help))
}

/// Roff that shows text as it is.
fn verbatim(text: &str) -> String {
    let line = |line: &str| format!("\\&{}\n", line.replace('\\', "\\e").replace('-', "\\-"));
    format!(".nf\n{}.fi", text.lines().map(line).collect::<String>())
}
