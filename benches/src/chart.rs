//! Draws batchlock's speed in each workload, as a multiple of async-redis-lock's.

use std::fmt::Write;

use crate::sample::Sample;

const WIDTH: usize = 760;
const ROW_HEIGHT: usize = 21;
const TOP: usize = 58;
/// Where the bars begin, and the most room that one may take.
const LEFT: f64 = 290.0;
const LONGEST_BAR: f64 = 420.0;

/// A workload's name, and its ratio in each round.
pub type Bar = (String, Sample);

/// Each group of bars has a heading.
pub fn draw(server: &str, groups: &[(&str, &[Bar])]) -> String {
    let bars = groups.iter().flat_map(|(_, bars)| *bars);
    let most = bars.clone().map(|(_, ratios)| ratios.quantile(0.75)).fold(1.0, f64::max);
    let x = |ratio: f64| (LEFT + ratio / most * LONGEST_BAR).round();
    let height = TOP + (groups.len() + bars.count()) * ROW_HEIGHT + 10;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='{WIDTH}' height='{height}' fill='white'/>\n\
         <text x='12' y='24' font-size='15'>Locks per second with default settings, divided by async-redis-lock's, on {server}</text>\n\
         <text x='12' y='42' fill='#555'>Blue is faster and orange is slower. A thin line spans the middle half of the rounds.</text>\n\
         <path d='M{} {TOP}V{}' stroke='#555' stroke-dasharray='3'/>\n",
        x(1.0),
        height - 6,
    );
    let mut tops = (TOP..).step_by(ROW_HEIGHT);
    for (heading, bars) in groups {
        let baseline = tops.next().unwrap_or_default() + 14;
        let _ = writeln!(svg, "<text x='12' y='{baseline}' font-weight='bold'>{heading}</text>");
        for ((name, ratios), top) in bars.iter().zip(&mut tops) {
            let [low, median, high] = [0.25, 0.5, 0.75].map(|it| ratios.quantile(it));
            let colour = if median < 1.0 { "#e8a05c" } else { "#6aa6d8" };
            let _ = writeln!(
                svg,
                "<text x='{}' y='{baseline}' text-anchor='end'>{name}</text>\
                 <rect x='{LEFT}' y='{top}' width='{}' height='16' fill='{colour}'/>\
                 <path d='M{} {}H{}' stroke='black'/>\
                 <text x='{}' y='{baseline}'>{median:.2}</text>",
                LEFT - 6.0,
                x(median) - LEFT,
                x(low),
                top + 8,
                x(high),
                x(high) + 5.0,
                baseline = top + 12,
            );
        }
    }
    svg + "</svg>\n"
}
