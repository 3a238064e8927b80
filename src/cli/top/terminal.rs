//! Runs the interactive `top`: reads keys, draws the screen, and leaves the terminal as it was.

use std::io::{self, Write};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{cursor, execute, queue};
use futures_lite::{StreamExt, stream};
use tokio::sync::mpsc;

use super::screen::Screen;
use super::watch::Watch;
use crate::cli::failure::Outcome;
use crate::cli::stop_signals::StopSignals;

/// The terminal in raw mode, on its alternate screen, until this is dropped.
struct Terminal;

impl Terminal {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let entered = Self;
        execute!(io::stdout(), EnterAlternateScreen, DisableLineWrap, cursor::Hide)?;
        Ok(entered)
    }

    /// In one write, so that nothing flickers.
    fn draw(&self, screen: &mut Screen) -> io::Result<()> {
        let height = terminal::size().ok().map(|(_, rows)| rows).filter(|rows| *rows > 0);
        let mut frame = Vec::new();
        for (row, line) in (0..).zip(screen.lines(height.unwrap_or(24).into())) {
            queue!(frame, cursor::MoveTo(0, row), Print(line), Clear(ClearType::UntilNewLine))?;
        }
        queue!(frame, Clear(ClearType::FromCursorDown))?;
        let mut out = io::stdout().lock();
        out.write_all(&frame).and_then(|()| out.flush())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = execute!(io::stdout(), cursor::Show, EnableLineWrap, LeaveAlternateScreen);
        _ = terminal::disable_raw_mode();
    }
}

pub async fn run(watch: Watch<'_>) -> Outcome {
    let (mut signals, mut screen) = (StopSignals::catch()?, Screen::default());
    screen.show(Ok(watch.last.clone()));
    let terminal = Terminal::enter()?;
    let (sender, mut events) = mpsc::channel(16);
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    // A stream, so that a key does not cancel the request that is under way.
    let answers = stream::unfold(watch, async |mut watch| Some((watch.next().await, watch)));
    let mut answers = std::pin::pin!(answers);
    loop {
        terminal.draw(&mut screen)?;
        tokio::select! {
            Some(answer) = answers.next() => screen.show(answer.map_err(|error| error.to_string())),
            event = events.recv() => match event {
                Some(Event::Key(key)) => match (key.code, key.modifiers) {
                    (KeyCode::Char('q' | 'Q') | KeyCode::Esc, _) => return Ok(()),
                    (KeyCode::Char('c'), KeyModifiers::CONTROL) => return Ok(()),
                    (code, _) => screen.press(code),
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = signals.next() => return Ok(()),
        }
    }
}
