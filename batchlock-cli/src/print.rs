//! All output. Keys, labels and servers' replies are other people's text, so control characters are
//! escaped.

use std::io::{self, Write};

/// A cell that is wider than this shifts the rest of its own row, and does not widen the column.
const WIDEST_COLUMN: usize = 60;

/// It is not an error if the reader has closed the pipe, as `head` does.
pub fn lines(lines: impl IntoIterator<Item: AsRef<str>>) -> io::Result<()> {
    let text = String::from_iter(lines.into_iter().map(|line| printable(line.as_ref()) + "\n"));
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "batchlock: {}", printable(message));
}

pub fn table<const N: usize>(head: [&str; N], rows: Vec<[String; N]>) -> io::Result<()> {
    let all = [head.map(String::from)].into_iter().chain(rows);
    let all = Vec::from_iter(all.map(|row| row.map(|cell| printable(&cell))));
    let widths: [_; N] = std::array::from_fn(|column| {
        all.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST_COLUMN)
    });
    lines(all.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned()
    }))
}

/// serde_json escapes only the characters below a space.
pub fn json(value: &serde_json::Value) -> io::Result<()> {
    lines([escape(&value.to_string(), |it| format!("\\u{:04x}", u32::from(it)))])
}

fn printable(text: &str) -> String {
    escape(text, |character| character.escape_default().collect())
}

fn escape(text: &str, spell: fn(char) -> String) -> String {
    let reorders = |it| matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|it| if it.is_control() || reorders(it) { spell(it) } else { it.into() })
        .collect()
}
