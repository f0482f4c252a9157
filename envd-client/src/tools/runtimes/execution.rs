//! What an execution gives, gathered within bounds.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::tools::Picture;

/// For each stream, and for the JSON object.
const MAX_BYTES: usize = 1 << 20;
const MAX_PICTURES: usize = 8;

/// How an execution ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The code ran to its end.
    #[default]
    Success,
    /// It raised an exception, or its runtime ended.
    Failed,
    /// It was interrupted when its time was up.
    Timeout,
    /// It was interrupted by its caller.
    Canceled,
}

/// What some code has done. As JSON, a picture is its `media_type`, and its `data` in base64.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Execution {
    /// How it ended.
    pub outcome: Outcome,
    /// The value of a last expression, as the runtime shows it.
    pub value: Option<String>,
    /// The last MiB that it printed.
    pub stdout: String,
    /// The last MiB of its complaints.
    pub stderr: String,
    /// Present unless it succeeded.
    pub error: Option<String>,
    /// All that the code has given as output, merged.
    pub output: Map<String, Value>,
    /// Its first eight figures.
    #[serde(serialize_with = "in_base64")]
    pub pictures: Vec<Picture>,
    /// Whether the variables of earlier executions are gone.
    pub state_lost: bool,
    /// Sentences on what was cut or lost.
    pub notes: Vec<String>,
}

fn in_base64<S: serde::Serializer>(pictures: &[Picture], out: S) -> Result<S::Ok, S::Error> {
    let encoded = |picture: &Picture| json!({ "media_type": picture.media_type, "data": BASE64_STANDARD.encode(&picture.bytes) });
    out.collect_seq(pictures.iter().map(encoded))
}

impl Execution {
    pub(super) fn failure_to_start(&self, name: &str) -> String {
        let complaint = crate::tools::budget::tail(self.stderr.trim_end(), 2000);
        let why = self.error.as_deref().unwrap_or_default();
        let text =
            format!("the runtime `{name}` did not start, and nothing was run. {why}\n{complaint}");
        text.trim_end().into()
    }
}

/// An execution that is under way.
#[derive(Default)]
pub(super) struct Report {
    pub(super) execution: Execution,
    pub(super) stdout: Tail,
    pub(super) stderr: Tail,
    /// Whether the runtime has said that it runs the code.
    pub(super) has_begun: bool,
    output_bytes: usize,
    unshown_pictures: usize,
}

#[derive(Default)]
pub(super) struct Tail {
    text: String,
    dropped: usize,
}

impl Tail {
    pub(super) fn push(&mut self, text: &str) {
        self.text += text;
        if self.text.len() > 2 * MAX_BYTES {
            self.cut();
        }
    }

    fn cut(&mut self) {
        let start = self.text.ceil_char_boundary(self.text.len().saturating_sub(MAX_BYTES));
        self.text.drain(..start);
        self.dropped = self.dropped.saturating_add(start);
    }
}

impl Report {
    pub(super) fn end(&mut self, value: Option<String>, error: Option<String>) {
        self.execution.outcome = if error.is_some() { Outcome::Failed } else { Outcome::Success };
        (self.execution.value, self.execution.error) = (value, error);
    }

    pub(super) fn add_output(&mut self, output: Map<String, Value>) {
        let size = |key: &str, value: &Value| key.len() + value.to_string().len();
        for (key, value) in output {
            let replaced = self.execution.output.get(&key).map_or(0, |old| size(&key, old));
            let total = self.output_bytes - replaced + size(&key, &value);
            let note = "Some output was left out, because all of it may have 1 MiB";
            if total <= MAX_BYTES {
                self.output_bytes = total;
                self.execution.output.insert(key, value);
            } else if self.execution.notes.is_empty() {
                self.execution.notes.push(note.into());
            }
        }
    }

    pub(super) fn add_picture(&mut self, data: &str) {
        let bytes = BASE64_STANDARD.decode(data).unwrap_or_default();
        let has_room = self.execution.pictures.len() < MAX_PICTURES
            && bytes.len() as u64 <= Picture::MAX_BYTES;
        match Picture::media_type_of(&bytes) {
            Some(media_type) if has_room => {
                self.execution.pictures.push(Picture { media_type, bytes });
            }
            _ => self.unshown_pictures += 1,
        }
    }

    pub(super) fn finish(mut self) -> Execution {
        let notes = &mut self.execution.notes;
        for (name, tail) in [("stdout", &mut self.stdout), ("stderr", &mut self.stderr)] {
            tail.cut();
            if tail.dropped > 0 {
                notes.push(format!("The first {} bytes of {name} were not kept", tail.dropped));
            }
        }
        if self.unshown_pictures > 0 {
            notes.push(format!(
                "Pictures left out: {}. There may be {MAX_PICTURES}, each a PNG, JPEG, GIF or WebP of at \
                 most {} bytes",
                self.unshown_pictures,
                Picture::MAX_BYTES
            ));
        }
        Execution { stdout: self.stdout.text, stderr: self.stderr.text, ..self.execution }
    }
}
