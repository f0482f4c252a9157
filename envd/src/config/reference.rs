//! Keeps the manual's page of settings equal to their tables.

use std::fmt::Write as _;

use super::ROWS;
use crate::base::Limits;

/// In the largest unit that divides it.
fn amount(key: &str, value: u64) -> String {
    let units: &[_] = match key.rsplit('_').next() {
        Some("ms") => &[(3_600_000, "h"), (60_000, "min")],
        _ if key.contains("bytes") => &[(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")],
        _ => &[],
    };
    let unit = units.iter().find(|&&(size, _)| value.is_multiple_of(size));
    unit.map_or(value.to_string(), |(size, name)| format!("{} {name}", value / size))
}

#[test]
fn the_page_of_settings_is_fresh() {
    let mut page = String::from(
        "# The daemon's settings\n\n\
         Generated from their definitions. [The daemon](../daemon.md#changing-a-setting) says how to give them.\n\
         Each variable's name starts with `A13N_ENVD_`.\n\n\
         | Key | Meaning | Default | Variable | Flag |\n|---|---|---|---|---|\n",
    );
    let mut rows = Vec::from_iter(ROWS);
    rows.sort_by_key(|row| row.key);
    for row in rows {
        let variable = row.variable.map(|(name, _)| format!("`{name}`")).unwrap_or_default();
        let flag = row.flag().map(|flag| format!("`--{flag}`")).unwrap_or_default();
        writeln!(page, "| `{}` | {} | {} | {variable} | {flag} |", row.key, row.about, row.default)
            .unwrap();
    }
    page += "\n## Limits\n\nThese are the keys of `limits`. Give sizes in bytes, and times in milliseconds.\n\n\
             | Key | Bounds | Default |\n|---|---|---|\n";
    for &(key, default, about) in Limits::ROWS {
        writeln!(page, "| `{key}` |{about} | {} |", amount(key, default)).unwrap();
    }
    eip_testing::ensure_fresh("docs/reference/settings.md", &page);
}
