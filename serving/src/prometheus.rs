//! Prometheus's text format.

use std::fmt::Write as _;

/// The `Content-Type` of a page.
pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Whether a series of this name only grows.
pub fn is_counter(name: &str) -> bool {
    name.ends_with("_total")
}

/// Adds the series of one name to `page`. Each has its labels and its value.
pub fn write<'a, L>(page: &mut String, name: &str, series: impl IntoIterator<Item = (L, f64)>)
where
    L: IntoIterator<Item = (&'a str, &'a str)>,
{
    // A string takes every write.
    _ = writeln!(page, "# TYPE {name} {}", if is_counter(name) { "counter" } else { "gauge" });
    for (labels, value) in series {
        let labels: Vec<_> =
            labels.into_iter().map(|(label, text)| format!("{label}={}", quoted(text))).collect();
        _ = match &labels[..] {
            [] => writeln!(page, "{name} {value}"),
            _ => writeln!(page, "{name}{{{}}} {value}", labels.join(",")),
        };
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
