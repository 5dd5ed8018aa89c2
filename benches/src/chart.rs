//! Draws the speed results as an SVG: one panel of bars for each workload.

use std::fmt::Write;

use crate::contenders::Kind;

const PANEL: (usize, usize) = (450, 250);
const LABEL_WIDTH: usize = 160;
const LONGEST_BAR: f64 = 225.0;

pub fn draw(server: &str, panels: &[(String, Vec<(Kind, f64)>)]) -> String {
    let (width, height) = (2 * PANEL.0, 40 + panels.len().div_ceil(2) * PANEL.1);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n\
         <text x='12' y='24' font-size='15'>Lock-and-release cycles per second on {server}, over loopback (longer is faster)</text>\n"
    );
    for (index, (title, bars)) in panels.iter().enumerate() {
        let (left, top) = (index % 2 * PANEL.0 + LABEL_WIDTH, 56 + index / 2 * PANEL.1);
        let fastest = bars.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        let _ = writeln!(svg, "<text x='{left}' y='{top}' font-weight='bold'>{title}</text>");
        for (row, (kind, rate)) in bars.iter().enumerate() {
            let (y, length) = (top + 8 + 19 * row, (rate / fastest * LONGEST_BAR).ceil() as usize);
            let colour = if kind.is_ours() { "#1f6fb2" } else { "#a9b1b8" };
            let _ = writeln!(
                svg,
                "<text x='{}' y='{baseline}' text-anchor='end'>{}</text>\
                 <rect x='{left}' y='{y}' width='{length}' height='15' fill='{colour}'/>\
                 <text x='{}' y='{baseline}'>{rate:.0}</text>",
                left - 6,
                kind.name().replace('`', ""),
                left + length + 5,
                baseline = y + 12,
            );
        }
    }
    svg + "</svg>\n"
}
