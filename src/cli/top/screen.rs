//! What the interactive `top` shows, and how keys change it.

use std::cmp::Reverse;

use crossterm::event::KeyCode;
use serde_json::Value;

use super::sections::{SECTIONS, SUMMARY, Section};
use crate::cli::admin::{items, number};
use crate::cli::output::{Style, Table, printable};

const KEYS: &str = "q quit   tab next table   up/down scroll   left/right sort   r reverse";
/// The lines of a table that are not its rows: a gap, a title and the column names.
const TABLE_LINES: usize = 3;

#[derive(Default)]
pub struct Screen {
    answer: Value,
    /// Why the last request failed, if it did. The figures are then those from before.
    failure: Option<String>,
    panes: [Pane; SECTIONS.len()],
    focus: usize,
}

#[derive(Default)]
struct Pane {
    /// The column to sort by, once the user has chosen one.
    column: Option<usize>,
    reversed: bool,
    scrolled: usize,
    /// How many rows it had room for when it was last drawn.
    room: usize,
}

impl Screen {
    pub fn show(&mut self, answer: Result<Value, String>) {
        self.failure = answer.map(|answer| self.answer = answer).err();
    }

    pub fn press(&mut self, key: KeyCode) {
        let (panes, section) = (self.panes.len(), &SECTIONS[self.focus]);
        let (pane, columns) = (&mut self.panes[self.focus], section.columns.len());
        let column = pane.column(section);
        match key {
            KeyCode::Tab => self.focus = (self.focus + 1) % panes,
            KeyCode::BackTab => self.focus = (self.focus + panes - 1) % panes,
            KeyCode::Down | KeyCode::Char('j') => pane.scrolled = pane.scrolled.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => pane.scrolled = pane.scrolled.saturating_sub(1),
            KeyCode::PageDown => pane.scrolled = pane.scrolled.saturating_add(pane.room),
            KeyCode::PageUp => pane.scrolled = pane.scrolled.saturating_sub(pane.room),
            KeyCode::Home => pane.scrolled = 0,
            KeyCode::End => pane.scrolled = usize::MAX,
            KeyCode::Right | KeyCode::Char('s') => pane.column = Some((column + 1) % columns),
            KeyCode::Left => pane.column = Some((column + columns - 1) % columns),
            KeyCode::Char('r') => pane.reversed = !pane.reversed,
            _ => {}
        }
    }

    /// The text for a terminal of this height.
    pub fn lines(&mut self, height: usize) -> Vec<String> {
        let mut lines = vec![printable(self.failure.as_deref().unwrap_or(KEYS).as_bytes())];
        lines.extend(table(SUMMARY, std::slice::from_ref(&self.answer)));
        let counts = SECTIONS.map(|section| items(&self.answer[section.list]).len());
        let shown = |at: &usize| counts[*at] > 0 || *at == self.focus;
        let shown: Vec<_> = (0..counts.len()).filter(shown).collect();
        let rooms = share(counts, height.saturating_sub(lines.len() + TABLE_LINES * shown.len()));
        for at in shown {
            let rows = items(&self.answer[SECTIONS[at].list]);
            lines.extend(self.panes[at].lines(&SECTIONS[at], rows, rooms[at], at == self.focus));
        }
        lines.truncate(height);
        lines
    }
}

impl Pane {
    fn column(&self, section: &Section) -> usize {
        let usual = section.columns.iter().position(|name| *name == section.order);
        self.column.or(usual).unwrap_or(0)
    }

    fn lines(
        &mut self,
        section: &Section,
        rows: &[Value],
        room: usize,
        focused: bool,
    ) -> Vec<String> {
        (self.room, self.scrolled) = (room, self.scrolled.min(rows.len() - room));
        let name = section.columns[self.column(section)];
        let mut sorted: Vec<_> = rows.iter().collect();
        // Names and ids read upwards, and figures downwards.
        match name {
            "shard" | "core" | "node_id" => sorted.sort_by_key(|row| number(&row[name])),
            _ => sorted.sort_by_key(|row| (row[name].as_str(), Reverse(number(&row[name])))),
        }
        if self.reversed {
            sorted.reverse();
        }
        let visible: Vec<_> = sorted.into_iter().skip(self.scrolled).take(room).cloned().collect();
        let (mark, last) = (if focused { '>' } else { ' ' }, self.scrolled + room);
        let first = last.min(self.scrolled + 1);
        let title = format!("{mark} {}: {first}-{last} of {}, by {name}", section.list, rows.len());
        [String::new(), title].into_iter().chain(table(section.columns, &visible)).collect()
    }
}

fn table(columns: &[&str], rows: &[Value]) -> Vec<String> {
    Table::new(Style::Aligned, columns).lines(rows)
}

/// Shares the screen's lines among the lists, as evenly as their lengths allow.
fn share<const N: usize>(counts: [usize; N], lines: usize) -> [usize; N] {
    let total = |most: usize| counts.iter().map(|count| most.min(*count)).sum::<usize>();
    let longest = counts.into_iter().max().unwrap_or(0);
    let most = (1..=longest).take_while(|most| total(*most) <= lines).last().unwrap_or(1);
    counts.map(|count| count.min(most))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_screen_fits_its_terminal() {
        assert_eq!(share([30, 30, 2, 0], 12), [5, 5, 2, 0]);
        assert_eq!(share([30, 0, 2, 2], usize::MAX), [30, 0, 2, 2]);
    }

    #[test]
    fn every_table_that_has_rows_is_shown() {
        for Section { list, .. } in SECTIONS {
            let mut screen = Screen::default();
            screen.show(Ok(json!({ list: [{}] })));
            assert!(screen.lines(40).iter().any(|line| line.contains(&format!("{list}: 1-1"))));
        }
    }

    #[test]
    fn keys_scroll_and_sort_the_chosen_table() {
        let topic = |rate| json!({ "name": format!("t{rate}"), "produced/s": rate });
        let mut screen = Screen::default();
        screen.show(Ok(json!({ "topics": (0..10).map(topic).collect::<Value>() })));
        for (key, first) in [
            (KeyCode::Null, "t9"),
            (KeyCode::Down, "t8"),
            (KeyCode::End, "t2"),
            (KeyCode::PageUp, "t5"),
            (KeyCode::Home, "t9"),
            (KeyCode::Left, "t0"),
            (KeyCode::Char('r'), "t9"),
        ] {
            screen.press(key);
            let lines = screen.lines(9);
            assert!(lines.len() == 9 && lines[6].starts_with(first), "{key}: {lines:#?}");
        }
    }
}
