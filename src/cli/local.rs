//! The small commands that need no broker: completions and the manual page.

use std::io::Write;

use clap::CommandFactory;

use super::args::{Cli, EXAMPLES};
use super::failure::Outcome;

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
    let mut leaf = command.clone().bin_name(path).disable_help_flag(true).term_width(72);
    let help = leaf.render_help().to_string();
    writeln!(page, ".SS {path}\n{}", verbatim(&help))
}

/// Roff that shows text as it is.
fn verbatim(text: &str) -> String {
    let line = |line: &str| format!("\\&{}\n", line.replace('\\', "\\e").replace('-', "\\-"));
    format!(".nf\n{}.fi", text.lines().map(line).collect::<String>())
}
