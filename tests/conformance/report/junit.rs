//! The report that CI systems read.

use super::{escaped, explanation, printable};
use crate::case::Outcome;
use crate::run::Run;

/// `objections` has a list for each run.
pub(crate) fn document(runs: &[Run], objections: &[Vec<String>]) -> String {
    let mut text = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    for (run, objections) in runs.iter().zip(objections) {
        let subject = escaped(&printable(&run.subject));
        for suite in run.outcomes.chunk_by(|one, other| one.carrier == other.carrier) {
            let failures = suite.iter().filter(|it| it.word() == "failed").count();
            let skipped = suite.iter().filter(|it| it.result.is_err()).count() - failures;
            let (carrier, tests) = (suite[0].carrier.name(), suite.len());
            text += &format!(
                "<testsuite name=\"{carrier}\" package=\"{subject}\" tests=\"{tests}\" failures=\"{failures}\" skipped=\"{skipped}\">\n"
            );
            text.extend(suite.iter().map(case));
            text += "</testsuite>\n";
        }
        // Or a run in which nothing ran would look like a pass.
        if let Some(why) =
            run.error.clone().or(Some(objections.join("; ")).filter(|it| !it.is_empty()))
        {
            text += &format!(
                "<testsuite name=\"verdict\" package=\"{subject}\" tests=\"1\" errors=\"1\">\n\
                 <testcase classname=\"verdict\" name=\"the run as a whole\"><error message=\"{}\"/></testcase>\n</testsuite>\n",
                escaped(&printable(&why))
            );
        }
    }
    text + "</testsuites>\n"
}

fn case(outcome: &Outcome) -> String {
    let Outcome { case, carrier, took, .. } = outcome;
    let why = escaped(&explanation(outcome));
    let inner = match outcome.word() {
        "passed" => String::new(),
        "failed" => format!(
            r#"<failure type="{}" message="{} does not hold">{why}</failure>"#,
            case.rule.level, case.rule.id
        ),
        "known" => format!(r#"<skipped message="a known failure">{why}</skipped>"#),
        _ => format!(r#"<skipped message="{}"/>"#, why.trim()),
    };
    format!(
        "<testcase classname=\"{}.{}\" name=\"{}\" time=\"{:.3}\">{inner}</testcase>\n",
        carrier.name(),
        case.rule.id,
        case.name,
        took.as_secs_f64()
    )
}
