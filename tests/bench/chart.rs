//! Draws each ratio against its target.

use std::fmt::Write;

const WIDTH: usize = 900;
const ROW_HEIGHT: usize = 20;
/// Where the bars start, and how long one is that just meets its target.
const LEFT: f64 = 490.0;
const TARGET_LENGTH: f64 = 140.0;
/// A bar is cut at this many times its target.
const LONGEST: f64 = 2.0;

pub(crate) struct Bar {
    pub(crate) job: &'static str,
    /// What the ratio is to.
    pub(crate) beside: String,
    pub(crate) ratio: f64,
    pub(crate) most: f64,
}

impl Bar {
    /// It is judged as it is printed, with two decimals.
    pub(crate) fn is_met(&self) -> bool {
        (self.ratio * 100.0).round() <= (self.most * 100.0).round()
    }
}

/// Each row has a scale of its own, so that one line marks every target.
pub(crate) fn svg(bars: &[Bar]) -> String {
    let (height, line) = ((bars.len() + 2) * ROW_HEIGHT, LEFT + TARGET_LENGTH);
    let (names_end, figures_start) = (LEFT - 8.0, LEFT + LONGEST * TARGET_LENGTH + 8.0);
    let mut rows = String::new();
    for (bar, y) in bars.iter().zip((2 * ROW_HEIGHT..).step_by(ROW_HEIGHT)) {
        let Bar { ratio, most, .. } = bar;
        let (job, beside) = (plain(bar.job), plain(&bar.beside));
        let (top, length) = (y - 11, (ratio / most).min(LONGEST) * TARGET_LENGTH);
        let (colour, sign) = if bar.is_met() { ("#2b7bba", "≤") } else { ("#d9730d", "&gt;") };
        writeln!(
            rows,
            r##"<text x="{names_end}" y="{y}" text-anchor="end">{job} ÷ {beside}</text>
<rect x="{LEFT}" y="{top}" width="{length:.0}" height="14" fill="{colour}"/>
<text x="{figures_start}" y="{y}">{ratio:.2} {sign} {most}</text>"##
        )
        .unwrap();
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">
<title>Each ratio against its target. Shorter is better.</title>
<rect width="100%" height="100%" fill="white"/>
{rows}<text x="{line}" y="16" text-anchor="middle">target (shorter is better)</text>
<path d="M{line} 22V{height}" stroke="black" stroke-dasharray="3"/>
</svg>
"#
    )
}

fn plain(markdown: &str) -> String {
    markdown.replace('`', "").replace('&', "&amp;").replace('<', "&lt;")
}
